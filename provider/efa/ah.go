package efa

import (
	"encoding/binary"
	"sync"
	"sync/atomic"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
)

type gid = [16]byte

// A senderTable has the GID behind each number of an address handle. A completion has the
// number in place of the GID whenever there is one. It may outlive the handle, so entries stay.
type senderTable struct {
	// known is nil while a handle is being made, whose number a completion could name before the table has it.
	known    atomic.Pointer[[]gid]
	changing sync.Mutex
}

// await waits for the handle that is being made.
func (t *senderTable) await() {
	t.changing.Lock()
	defer t.changing.Unlock()
}

// NewAH returns a vector that starts with the device's number for the handle.
func (c *context) NewAH(spec provider.AHSpec) (handle uint32, vector provider.Vector, err error) {
	t := &c.senders
	t.changing.Lock()
	defer t.changing.Unlock()
	known := *t.known.Swap(nil)
	defer t.known.Store(&known)

	var resp abi.EFACreateAHResp
	handle, err = c.Kernel.CreateAH(spec.PD.Handle, spec.Attr, kernel.DriverData{Out: kernel.Bytes(&resp)})
	if err != nil {
		return 0, vector, err
	}
	next := make([]gid, max(len(known), int(resp.AddressHandle)+1))
	copy(next, known)
	next[resp.AddressHandle], known = spec.Attr.GRH.DGID, next
	binary.LittleEndian.PutUint16(vector[:], resp.AddressHandle)
	return handle, vector, nil
}
