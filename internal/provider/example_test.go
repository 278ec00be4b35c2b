package provider_test

import (
	"fmt"

	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/work"
)

// A provider's PostRecv and Poll share a ledger, in which only a polled completion makes room.
func ExampleOrderedRecvs() {
	var ledger provider.OrderedRecvs
	ledger.Init(provider.RecvRules{Depth: 2, MaxSGE: 1})

	reqs := []work.Recv{{ID: 10}, {ID: 11}, {ID: 12}}
	fit := ledger.Fit(len(reqs))
	for i := range fit {
		*ledger.ID(ledger.Posted + i) = reqs[i].ID
	}
	ledger.Publish(ledger.Posted + fit)
	fmt.Println("posted:", fit, "room:", ledger.Fit(1))

	id := ledger.Retire()
	fmt.Println("completed:", id, "room:", ledger.Fit(1))
	// Output:
	// posted: 2 room: 0
	// completed: 10 room: 1
}
