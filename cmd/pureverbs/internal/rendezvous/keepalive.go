package rendezvous

import (
	"errors"
	"fmt"
	"net"
	"time"
)

// SilenceLimit is how long the peer's host may leave TCP unanswered. Its kernel
// answers, so a peer that is merely busy or stopped never runs into it.
const SilenceLimit = 15 * time.Second

// watched makes conn fail once the peer's host has died, which sends no notice.
func watched(conn net.Conn) (net.Conn, error) {
	const idle, interval = 3 * time.Second, time.Second
	tcp, isTCP := conn.(*net.TCPConn)
	if !isTCP {
		return conn, nil
	}
	probes := net.KeepAliveConfig{Enable: true, Idle: idle, Interval: interval, Count: int((SilenceLimit - idle) / interval)}
	if err := errors.Join(tcp.SetKeepAliveConfig(probes), limitRetransmission(tcp)); err != nil {
		return nil, errors.Join(fmt.Errorf("turn on TCP keep-alive: %w", err), conn.Close())
	}
	return conn, nil
}
