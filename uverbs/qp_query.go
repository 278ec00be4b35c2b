package uverbs

import (
	"time"

	"github.com/pureverbs/pureverbs/abi"
)

// QPAttr holds the state of a queue pair and the settings in force, as its device reports them. A setting that the
// state or the transport lacks is zero. [InitAttr], [ReceiveAttr] and [SendAttr] explain the fields.
type QPAttr struct {
	_ struct{}

	State     State
	Port      int
	PKeyIndex int
	Deny      Access
	QKey      uint32

	Source GID
	// Remote has the peer's addresses and queue pair number. Its PSN is the next one that this side expects.
	Remote Endpoint
	Path   Path
	MTU    int
	PSN    uint32 // this side's packet sequence number, which some devices advance as they send

	RNRDelay       time.Duration
	AckTimeout     time.Duration
	Retries        Retries
	RNRRetries     Retries
	MaxReadsIssued int // SendAttr.MaxReads
	MaxReadsServed int // ReceiveAttr.MaxReads
}

// Query asks the device for the queue pair's state and settings.
func (q *QP) Query() (attr QPAttr, err error) {
	err = q.transition("query", func() error {
		d := q.node.device
		resp, err := d.provider.QueryQP(q.queue)
		attr.State = State(resp.QPState)
		if err != nil || attr.State == StateReset {
			return err
		}
		sources := []GID{q.source}
		d.nameNetdevs(sources)
		attr.Source, attr.Port, attr.PKeyIndex, attr.PSN = sources[0], int(resp.PortNum), int(resp.PKeyIndex), resp.SQPSN
		if q.has(abi.QPAttrQKey) {
			attr.QKey = resp.QKey
		}
		if q.has(abi.QPAttrAccessFlags) {
			attr.Deny = q.servable() &^ Access(resp.QPAccessFlags)
			if attr.State == StateInit { // mlx5 withholds reads and atomics until it knows how many to serve
				attr.Deny = q.servable() & q.init.Deny
			}
		}
		switch {
		case q.service.Addressed:
			attr.MTU = q.mtu
		case q.state == StateInit || resp.DestQPNum == 0:
			return nil
		default:
			q.describeConnection(&attr, &resp)
		}
		q.describeTimers(&attr, &resp)
		return nil
	})
	return attr, err
}

func (q *QP) describeConnection(attr *QPAttr, resp *abi.QueryQPResp) {
	attr.MTU, attr.Path = mtuBytes(resp.PathMTU), pathOf(resp.Dest)
	attr.Path.PKey = q.node.device.pkey(q.port, attr.PKeyIndex)
	if c := q.connection.Load(); c != nil && q.port.Ethernet { // mlx5 does not report the priority
		attr.Path.ServiceLevel = c.attr.SL
	}
	attr.Remote = Endpoint{QPN: resp.DestQPNum, PSN: resp.RQPSN}
	if attr.Path.Global {
		attr.Remote.GID = gidAddr(resp.Dest.DGID)
	}
	if !q.port.Ethernet {
		attr.Remote.LID = resp.Dest.DLID
	}
}

func (q *QP) describeTimers(attr *QPAttr, resp *abi.QueryQPResp) {
	if q.has(abi.QPAttrMinRNRTimer) {
		attr.RNRDelay, attr.MaxReadsServed = rnrDelay(resp.MinRNRTimer), int(resp.MaxDestRdAtomic)
	}
	if q.state < StateReadyToSend {
		return
	}
	if q.has(abi.QPAttrTimeout) {
		attr.AckTimeout, attr.Retries, attr.MaxReadsIssued = timeoutDuration(resp.Timeout), retriesOf(resp.RetryCnt), int(resp.MaxRdAtomic)
	}
	if q.has(abi.QPAttrRNRRetry) {
		attr.RNRRetries = retriesOf(resp.RNRRetry)
	}
}
