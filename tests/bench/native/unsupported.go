//go:build !(system && cgo && linux)

package main

import "log"

func main() {
	log.Fatal(`this program needs Linux, cgo, libibverbs-dev and the build tag "system"; start it with tests/bench/native/run`)
}
