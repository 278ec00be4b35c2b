package expect_test

import (
	"fmt"
	"io/fs"
	"os"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
)

func ExampleError() {
	var t *testing.T // that of the test

	_, err := os.Open("missing")
	expect.Error(t, err, fs.ErrNotExist, "missing")
}

func ExampleUnhex() {
	fmt.Printf("%q\n", expect.Unhex("7076 7262 01"))
	// Output: "pvrb\x01"
}
