// Package efa tests the efa provider against libefa. Its tests are built only for a guest that has the EFA model:
//
//	go run ./tests/guest test --device efa ./tests/conformance/efa
package efa
