// Package cminterop tests package cm and `pureverbs rping` against rdma-core's
// rping and ucmatose. Its tests are built only for a guest:
//
//	go run ./tests/guest test ./tests/interop/cminterop
package cminterop
