package link

import (
	"encoding/binary"
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/kernel"
)

// request sends an nldev command about one device and returns the replies.
func request(command, flags int, device uint32, attrs ...*nl.RtAttr) ([][]byte, error) {
	return kernel.NLDevRequest(command, flags, append(attrs, nl.NewRtAttr(abi.NLDevAttrDevIndex, nl.Uint32Attr(device)))...)
}

// uint32sAt returns every value at the end of a path of nested attribute types.
func uint32sAt(messages [][]byte, path ...uint16) ([]uint32, error) {
	found, err := kernel.NLAttrsAt(messages, path...)
	if err != nil {
		return nil, err
	}
	var values []uint32
	for _, m := range found {
		if len(m) != 4 {
			return nil, errors.New("the kernel sent a netlink attribute of the wrong size")
		}
		values = append(values, binary.NativeEndian.Uint32(m))
	}
	return values, nil
}

func driverID(device uint32) (uint32, error) {
	replies, err := request(abi.NLDevCmdGetChardev, 0, device, nl.NewRtAttr(abi.NLDevAttrChardevType, nl.ZeroTerminated("uverbs")))
	if err != nil {
		return 0, err
	}
	ids, err := uint32sAt(replies, abi.NLDevAttrUverbsDriverID)
	if len(ids) == 0 {
		return abi.DriverUnknown, err
	}
	return ids[0], nil
}

// openContexts counts verbs contexts, those of other PID namespaces included.
func openContexts(device uint32) (uint64, error) {
	summaries, err := kernel.CountObjects()
	for _, s := range summaries {
		if s.Index == device {
			return s.Counts["ctx"], nil
		}
	}
	return 0, err
}

// holders lists the visible processes that have a verbs context.
func holders(device uint32) ([]string, error) {
	replies, err := request(abi.NLDevCmdResCtxGet, unix.NLM_F_DUMP, device)
	if err != nil {
		return nil, err
	}
	threads, err := uint32sAt(replies, abi.NLDevAttrResCtx, abi.NLDevAttrResCtxEntry, abi.NLDevAttrResPID)
	var pids []string
	for _, thread := range threads {
		pids = append(pids, processOf(thread))
	}
	slices.Sort(pids)
	return slices.Compact(pids), err
}

// processOf is needed because the kernel reports the thread that made a
// context, which in a Go program is seldom the one that ps shows.
func processOf(thread uint32) string {
	id := strconv.FormatUint(uint64(thread), 10)
	status, err := os.ReadFile("/proc/" + id + "/status")
	if err != nil {
		return id
	}
	for line := range strings.Lines(string(status)) {
		if pid, ok := strings.CutPrefix(line, "Tgid:"); ok {
			return strings.TrimSpace(pid)
		}
	}
	return id
}
