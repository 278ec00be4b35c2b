// Package soak runs mixed traffic for a long time while everything around it goes wrong.
//
//	go run ./tests/guest --timeout 35m test ./tests/faults/soak -- -v --duration 20m
//
// Without --duration it is a smoke test of two seconds, on in-process devices.
package soak
