package stored_test

import (
	"fmt"
	"log"

	"github.com/pureverbs/pureverbs/internal/stored"
)

func ExampleForm_Split() {
	form := stored.Form{Kind: "range", Version: 1, Fields: 2}
	fields, err := form.Split([]byte("Range1:start=0x10, len=4\r\n"))
	if err != nil {
		log.Fatal(err)
	}
	start, length := fields.Uint("start", 64), fields.Uint("len", 32)
	fmt.Println(start, length, fields.Err())
	// Output: 16 4 <nil>
}
