// Package perftest tests `pureverbs bench` against Debian's perftest. Its tests run in a guest.
package perftest
