package session

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/routing"
	"github.com/pureverbs/pureverbs/internal/tuning"
	"github.com/pureverbs/pureverbs/uverbs"
)

// Prepare creates a connection that is to be connected by Connect.
func Prepare(config Config) (*Conn, error) {
	if err := config.Check(); err != nil {
		return nil, err
	}
	if config.device() != nil && !config.localIP().IsValid() {
		return newConn(config, uverbs.QPConfig{Port: config.Port, Source: config.Source}, "")
	}
	o, err := newOffer(config, netip.Addr{})
	if err != nil {
		return nil, err
	}
	c, err := o.ends[0].newConn(config)
	if err = errors.Join(err, o.close()); err != nil {
		return nil, closeOnError(c, err)
	}
	return c, nil
}

// RetryTime returns how long a request is sent again before it fails, or 0 once the connection has ended.
func (c *Conn) RetryTime() time.Duration {
	attr, _ := c.qp.Query()
	return attr.AckTimeout * time.Duration(max(attr.Retries, 0)+1)
}

// MetOverTCP reports whether Dial or Listen has made the connection without the connection manager.
func (c *Conn) MetOverTCP() bool { return c.config.overTCP }

// SamePath returns config with the settings that make another connection to c's peer take the same path as c.
func (c *Conn) SamePath(config Config) (Config, error) {
	attr, err := c.qp.Query()
	if err != nil {
		return config, err
	}
	attr.Path.FlowLabel = 0 // by default each queue pair has its own flow label, so that switches spread the load
	config.QP = tuning.Or(config.QP, uverbs.ConnectConfig{Path: attr.Path, AckTimeout: attr.AckTimeout})
	config.QP.MTU = tuning.Smaller(config.QP.MTU, attr.MTU)
	config.Port, config.Source, config.pathKnown = attr.Port, attr.Source, true
	config.PeerGID = c.peerGID
	return config, nil
}

// Endpoint returns what the peer needs to connect to a prepared connection. Its MTU and MaxReads are this side's limits.
func (c *Conn) Endpoint() uverbs.Endpoint {
	own := c.qp.Endpoint()
	own.MTU = tuning.Smaller(own.MTU, c.config.QP.MTU)
	if !c.config.Foreign { // only this engine is sure to use the lower of the two sides' values
		own.MaxReads = cmp.Or(c.config.QP.MaxReads, min(own.MaxReads, c.domain.attr.MaxReadsIssued))
	}
	return own
}

// Connect connects a prepared connection to the peer's endpoint. The zero fields of config are taken from Config.QP.
func (c *Conn) Connect(remote uverbs.Endpoint, config uverbs.ConnectConfig) error {
	own, agreed := c.Endpoint(), c.config.QP
	agreed.MTU = tuning.Smaller(own.MTU, remote.MTU)
	if !c.config.Foreign {
		agreed.MaxReads = tuning.Smaller(own.MaxReads, remote.MaxReads)
	}
	if err := tuning.CheckReads(c.config.QP.MaxReads, c.domain.attr); err != nil {
		return err
	}
	agreed = tuning.Or(config, agreed)
	if !c.config.pathKnown && remote.GID.IsValid() {
		attr, err := c.qp.Query()
		if err != nil {
			return err
		}
		if keys, _ := c.domain.Device().PKeys(attr.Port); attr.Source.Type == uverbs.GIDInfiniBand && attr.PKeyIndex < len(keys) {
			agreed.Path.PKey = cmp.Or(agreed.Path.PKey, keys[attr.PKeyIndex])
		}
		agreed = withKernelPath(background, agreed, c.domain.Device(), attr.Source, remote.GID, false)
	}
	if err := c.qp.Connect(remote, agreed); err != nil {
		return err
	}
	c.peerGID = remote.GID
	c.start(nil, netip.AddrPortFrom(own.GID, 0), netip.AddrPortFrom(remote.GID, 0))
	return nil
}

// withKernelPath fills the zero fields of config with the path that the connection manager would choose between two GIDs.
// That matters because a fabric is lossless only for the traffic class and service level that its operator has configured
// in the kernel. Set lowerMTU only if the peer has not been told the MTU yet.
func withKernelPath(ctx context.Context, config uverbs.ConnectConfig, device *uverbs.Device, source uverbs.GID, peer netip.Addr, lowerMTU bool) uverbs.ConnectConfig {
	system, _ := verbs.Kernel(device)
	query := kernel.PathQuery{Source: source.Addr, Peer: routing.Plain(peer), Ifindex: source.Ifindex, TrafficClass: config.Path.TrafficClass}
	infiniBand := source.Type == uverbs.GIDInfiniBand
	if infiniBand {
		query.PKey = config.Path.PKey
	}
	ctx, cancel := context.WithTimeout(ctx, proofTime)
	defer cancel()
	record, err := routing.KernelPath(ctx, system, query)
	if err != nil {
		return config // a container may lack the connection manager, and if there is no path, the first request will fail
	}
	chosen := uverbs.ConnectConfig{
		Path:       uverbs.Path{TrafficClass: record.TrafficClass, ServiceLevel: record.SL},
		AckTimeout: verbs.AckTimeout(device, record.PacketLifeTime+1),
	}
	if infiniBand {
		chosen.Path.MaxGbps, chosen.Path.Global = kernel.RateGbps(record.Rate), record.HopLimit > 0
		if mtu := 128 << record.MTU; lowerMTU && mtu >= tuning.MTUs[0] && mtu <= tuning.MTUs[len(tuning.MTUs)-1] {
			config.MTU = tuning.Smaller(config.MTU, mtu)
		}
	}
	return tuning.Or(config, chosen)
}

// Loopback returns a connection whose peer is itself.
func Loopback(config Config) (*Conn, error) {
	config.pathKnown = true // its packets do not leave the device
	c, err := Prepare(config)
	if err != nil {
		return nil, err
	}
	c.meet(c.hello())
	c.peerData = config.UserData
	if err := c.Connect(c.Endpoint(), uverbs.ConnectConfig{}); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}
