package mesh_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"sync"

	"github.com/pureverbs/pureverbs/internal/mesh"
	"github.com/pureverbs/pureverbs/rdmatest"
)

// Two members each contribute a word, and both get the two words.
func Example() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx, fabric := context.Background(), new(rdmatest.Fabric)
	addrs := map[int]string{0: "10.0.0.1:7000", 1: "10.0.0.2:7000"}
	var members sync.WaitGroup
	for rank, word := range []string{"hello", "world"} {
		device := fabric.NewDevice(netip.MustParseAddrPort(addrs[rank]).Addr())
		members.Go(func() {
			m, err := mesh.Join(ctx, mesh.Config{Rank: rank, Members: addrs, Device: device})
			check(err)
			team, err := m.Team("words", nil)
			check(err)
			words, err := team.Gather(ctx, []byte(word))
			check(err)
			fmt.Printf("%s\n", words)
			check(m.Close())
		})
	}
	members.Wait()
	check(fabric.Close())
	// Output:
	// [hello world]
	// [hello world]
}
