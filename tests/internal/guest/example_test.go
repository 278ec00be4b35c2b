package guest_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/pureverbs/pureverbs/tests/internal/guest"
)

func ExampleCommand() {
	ctx := context.Background()
	job, err := guest.Command(ctx, guest.Config{Kernel: "6.1", Timeout: time.Minute}, []string{"pureverbs", "devices"})
	if err != nil {
		log.Fatal(err)
	}
	defer job.Close()
	status, err := job.Run(ctx)
	fmt.Println(status, err)
}
