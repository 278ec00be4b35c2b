package progress_test

import (
	"bytes"
	"fmt"

	"github.com/pureverbs/pureverbs/internal/progress"
)

// The bar is drawn only on a terminal, so a log file or a pipe gets nothing.
func ExampleStart() {
	var file bytes.Buffer
	bar := progress.Start(&file, "copying", 100)
	for range 10 {
		bar.Add(10)
	}
	bar.Finish()
	fmt.Printf("%q\n", file.String())
	// Output: ""
}
