package handshake_test

import (
	"fmt"

	"github.com/pureverbs/pureverbs/internal/handshake"
)

func ExampleAppendRejection() {
	data := handshake.AppendRejection(nil, "déjà vu", 10)
	fmt.Println(handshake.ParseRejection(data))
	// Output: déj true
}
