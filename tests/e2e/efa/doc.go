// Package efa tests the command and the layers above the verbs on a host whose only devices are EFAs:
//
//	go run ./tests/guest test --device efa ./tests/e2e/efa
package efa
