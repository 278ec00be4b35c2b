package replace_test

import (
	"context"
	"fmt"
	"log"

	"github.com/pureverbs/pureverbs/cmd/pureverbs/internal/replace"
)

func Example() {
	file, err := replace.Create(context.Background(), "/etc/motd")
	if err != nil {
		log.Fatal(err)
	}
	defer file.Close()
	if _, err := fmt.Fprintln(file, "Welcome."); err != nil {
		log.Print(err)
	} else if err := file.Commit(0o644); err != nil {
		log.Print(err)
	}
}
