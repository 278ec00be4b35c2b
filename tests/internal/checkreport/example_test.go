package checkreport_test

import (
	"fmt"

	"github.com/pureverbs/pureverbs/tests/internal/checkreport"
)

func ExampleFinding_Heading() {
	fmt.Println(checkreport.Finding{Cause: "down", Suspect: &checkreport.End{Host: "node1", Port: "rxe0"}}.Heading())
	// Output: down at node1 rxe0
}
