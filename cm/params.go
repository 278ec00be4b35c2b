package cm

import (
	"cmp"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/tuning"
	"github.com/pureverbs/pureverbs/uverbs"
)

// The most bytes of a program's own data that can go with a Connect (56), an Accept (196) and a Reject (148).
const (
	MaxConnectData = kernel.ConnectDataSize
	MaxAcceptData  = kernel.AcceptDataSize
	MaxRejectData  = kernel.RejectDataSize
)

// Params holds the settings of Connect and Accept. The zero value works.
type Params struct {
	_ struct{}

	// UserData is given to the peer, which reads it with PeerData. It may have MaxConnectData bytes for Connect,
	// and MaxAcceptData for Accept. The peer gets it padded with zeros to that size, so encode a length if you need
	// one.
	UserData []byte
	// QP holds the settings of this side's queue pair. They apply whatever the peer or the kernel suggests, except
	// that the lower of the two sides' values wins for MTU and for MaxReads. MaxReads applies in both directions,
	// and by default is 16, or the device's limit if that is lower. On hardware, the default AckTimeout is no
	// shorter than the kernel's choice.
	//
	// The kernel chooses the fields of Path that are zero. For Accept it takes the TrafficClass, ServiceLevel and
	// FlowLabel of the peer's Connect. On RoCE, a TrafficClass also selects the ServiceLevel through the
	// interface's priority map, unless that is set too.
	//
	// A librdmacm peer takes its retry counts from the handshake: a server gets this side's Retries, and either
	// side gets unlimited RNR retries. Its own RNR delay is 655 ms.
	QP uverbs.ConnectConfig
}

const (
	defaultMaxReads = 16
	defaultRetries  = 6
	maxPriority     = 7 // of Ethernet
)

// check refuses now what the queue pair would refuse only after the peer has been told.
func (p *Params) check(maxData int, device uverbs.DeviceAttr) error {
	return cmp.Or(p.QP.Check(), tuning.CheckReads(p.QP.MaxReads, device), checkData(p.UserData, maxData))
}

func checkData(data []byte, limit int) error {
	if len(data) > limit {
		return fault.Exceeded("UserData", len(data), limit, "the private data has %d bytes, but at most %d fit; send the rest over the connection", len(data), limit)
	}
	return nil
}

// message returns a request or an answer. Its retry counts are suggestions for the peer's queue pair.
func (p *Params) message(qp *uverbs.QP, readsIssued, readsServed int) abi.UCMConnParam {
	m := abi.UCMConnParam{
		Valid: 1, QPNum: qp.Number(), InitiatorDepth: uint8(readsIssued), ResponderResources: uint8(readsServed),
		RetryCount: uint8(max(cmp.Or(p.QP.Retries, defaultRetries), 0)), RNRRetryCount: uint8(uverbs.RetryForever), FlowControl: 1,
	}
	if qp.Config().SRQ != nil {
		m.SRQ = 1
	}
	m.PrivateDataLen = uint8(copy(m.PrivateData[:], p.UserData))
	return m
}
