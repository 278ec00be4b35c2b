package launcher_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"sync"

	"github.com/pureverbs/pureverbs/internal/launcher"
)

func ExampleFromEnv() {
	variables := map[string]string{
		"SLURM_JOB_ID": "4711", "SLURM_STEP_ID": "0", "SLURM_PROCID": "3", "SLURM_NTASKS": "5", "SLURM_STEP_NODELIST": "node[01-04,7]",
	}
	job, err := launcher.FromEnv(func(name string) string { return variables[name] }, launcher.Job{})
	fmt.Println(job.Launcher, job.Rank, job.Size, job.Meeting, err)
	// Output: Slurm 3 5 node01 <nil>
}

func ExampleMeet() {
	ctx, id := context.Background(), rand.Text()
	var ranks sync.WaitGroup
	for rank, word := range []string{"all", "are", "here"} {
		ranks.Go(func() {
			meeting, err := launcher.Meet(ctx, launcher.Job{Rank: rank, Size: 3, Meeting: "127.0.0.1", ID: id}, launcher.Config{Purpose: "example"})
			if err != nil {
				log.Fatal(err)
			}
			defer meeting.Close()
			words, err := meeting.Exchange(ctx, []byte(word), 0)
			if rank == 2 {
				fmt.Printf("%s %v\n", words, err)
			}
		})
	}
	ranks.Wait()
	// Output: [all are here] <nil>
}
