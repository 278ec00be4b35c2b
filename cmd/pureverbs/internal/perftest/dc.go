package perftest

import "github.com/pureverbs/pureverbs/uverbs"

// dcKey is the one that perftest gives every DC target.
const dcKey = 0xffeeddcc

// addTarget gives a lane of -c DC, whose queue pair is an initiator, the target that serves the peer.
func (s *session) addTarget(l *lane) error {
	_, depth := s.depths()
	receives, err := s.pd.NewSRQ(uverbs.SRQConfig{Depth: depth, MaxSGE: 1})
	if err != nil {
		return err
	}
	path := uverbs.Path{ServiceLevel: uint8(s.ServiceLevel), TrafficClass: uint8(s.TrafficClass), PKey: s.host.partitionKey}
	target, err := s.pd.NewQP(uverbs.QPConfig{
		Transport: uverbs.DCT, RecvCQ: s.cq, SRQ: receives, Port: s.host.port.Number, Source: s.source,
		Target: uverbs.TargetConfig{Key: dcKey, Path: path, MTU: s.MTU},
	})
	if err != nil {
		return err
	}
	l.receiver = receives
	if s.announcesBoth() || s.control.server {
		l.local.QPN = target.Number()
	}
	return nil
}

// announcesBoth reports whether each end tells of its initiators, and then of its targets.
// In other tests of -c DC, the client tells of its initiators, and the server of its targets.
func (o *Options) announcesBoth() bool {
	return o.Transport == uverbs.DCI && (o.Bidirectional || o.Test.Latency)
}

// announced returns the number of addresses that each end sends.
func (o *Options) announced() int {
	if o.announcesBoth() {
		return 2 * o.QPs
	}
	return o.QPs
}
