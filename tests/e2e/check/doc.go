// Package check tests `pureverbs check` on real kernels: alone, between the cards of a model, and between separate hosts.
package check
