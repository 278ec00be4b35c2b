package qp_test

import (
	"net"
	"net/netip"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/qp"
	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestUnorderedDeviceIsRefusedWithAPointerToTransfer(t *testing.T) {
	addr := netip.MustParseAddr("10.0.0.1")
	config := qp.Config{Device: rdmatest.NewFabric(t).NewEFA(addr, rdmatest.EFAConfig{})}
	near, far := net.Pipe()
	defer near.Close()
	defer far.Close()
	_, domainErr := qp.NewDomain(config.Device, qp.DomainConfig{})
	_, loopbackErr := qp.Loopback(config)
	_, listenErr := qp.Listen("10.0.0.1:7471", config)
	_, dialErr := qp.Dial(t.Context(), "10.0.0.2:7471", config)
	_, handshakeErr := qp.Handshake(t.Context(), near, config)
	for _, err := range []error{domainErr, loopbackErr, listenErr, dialErr, handshakeErr} {
		expect.Error(t, err, uverbs.ErrUnsupported, "package transfer")
	}
}
