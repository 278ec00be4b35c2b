// Package system holds the tests that boot guests (build tag "system"), and
// those that check the guest and the C peers from inside (build tag "kernel").
package system
