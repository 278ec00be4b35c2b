// Package sequences makes random calls of package uverbs, sound and unsound, and
// checks each result against a model. A seed gives the same calls on every device.
package sequences
