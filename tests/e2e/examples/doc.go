// Package examples runs the example programs as separate processes on a real
// kernel. Its tests are built only for a guest:
//
//	go run ./tests/guest test ./tests/e2e/examples
package examples
