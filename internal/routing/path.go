package routing

import (
	"context"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// KernelPath is kernel.QueryPath that spares RoCE the wait for a neighbour. Its traffic class
// and priority follow from the source's interface alone, so the path to the source itself has them.
func KernelPath(ctx context.Context, system kernel.System, query kernel.PathQuery) (abi.PathRec, error) {
	if query.PKey == 0 {
		toItself := query
		toItself.Peer = query.Source
		if path, err := kernel.QueryPath(ctx, system, toItself); err == nil { // it fails in a VRF
			return path, nil
		}
	}
	return kernel.QueryPath(ctx, system, query)
}
