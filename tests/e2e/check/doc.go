// Package check tests `pureverbs check` in one guest: alone, and between two cards. Package cluster tests it between hosts.
package check
