package token_test

import (
	"fmt"

	"github.com/pureverbs/pureverbs/internal/token"
	"github.com/pureverbs/pureverbs/work"
)

// Package uverbs packs a destination into a request, and the provider reads it back.
func ExampleNewDest() {
	request := work.Send{Dest: work.Dest(token.NewDest(3, 17, 0x11111111))}

	route, qpn, qkey := token.Dest(request.Dest).Fields()
	fmt.Printf("route %d, QP %d, Q_Key %#x\n", route, qpn, qkey)
	// Output: route 3, QP 17, Q_Key 0x11111111
}
