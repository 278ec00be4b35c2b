package main

import (
	"errors"
	"fmt"

	"github.com/pureverbs/pureverbs/group"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/uverbs"
	"github.com/pureverbs/pureverbs/work"
)

// explainCastFault rewords a failure of the device or the connection. The library's
// remedies are for whoever posts the requests, and cast's user has no hand in those.
func explainCastFault(err error) error {
	text := describeCastFault(err)
	if text == "" {
		return err
	}
	if member, ok := errors.AsType[*group.MemberError](err); ok {
		text = fmt.Sprintf("member %d: %s", member.Rank, text)
	}
	return fault.Explain(err, "%s", text)
}

func describeCastFault(err error) string {
	const failed = "the RDMA connection failed (%v), which points to a device or the network and not to the file or the flags; " +
		"Soft-RoCE does this when packets are lost; run cast again, and if it recurs see the kernel log and `pureverbs doctor` on both hosts"
	status, hasStatus := errors.AsType[work.Status](err)
	switch {
	case errors.Is(err, uverbs.ErrDeviceLost):
		return "the RDMA device has failed or was removed; see the kernel log, and run cast again once `pureverbs doctor` passes"
	case errors.Is(err, work.StatusRetryExceeded):
		return fmt.Sprintf("it does not answer (%v): its process or host has died, or the network to it is cut; "+
			"see its output, and run `pureverbs doctor` with its address", work.StatusRetryExceeded)
	case hasStatus:
		return fmt.Sprintf(failed, status)
	}
	for _, cause := range []error{uverbs.ErrOverrun, uverbs.ErrState, uverbs.ErrQueueFull, qp.ErrInterrupted} {
		if errors.Is(err, cause) {
			return fmt.Sprintf(failed, cause)
		}
	}
	return ""
}
