// Kvcache moves the paged KV cache of some prompts from a prefill process to a decode process, with package transfer.
//
//	kvcache                       both in this process, on in-process devices
//	kvcache prefill :7472         computes the caches that it is asked for
//	kvcache decode host:7472      asks for some, and checks them
//
// Each side has a pool of pages for every layer. The decoder reserves pages for a prompt, and sends their numbers
// in a notification. The prefiller writes each layer into them as soon as it has computed it, and notifies the decoder after the last.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/signal"

	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/transfer"
	"github.com/pureverbs/pureverbs/uverbs"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, out io.Writer) error {
	switch {
	case len(args) == 0:
		return inProcess(ctx, out)
	case len(args) == 2 && args[0] == "decode":
		return decode(ctx, transfer.Config{}, args[1], out)
	case len(args) == 2 && args[0] == "prefill":
		listener, err := net.Listen("tcp", args[1])
		if err != nil {
			return err
		}
		defer listener.Close()
		fmt.Fprintln(out, "listening on", listener.Addr())
		return prefill(ctx, transfer.Config{}, listener)
	}
	return errors.New("usage: kvcache [prefill ADDRESS | decode ADDRESS]")
}

// inProcess gives each side two devices.
func inProcess(ctx context.Context, out io.Writer) error {
	var fabric rdmatest.Fabric
	defer fabric.Close()
	host := func(number byte) transfer.Config {
		return transfer.Config{Devices: []*uverbs.Device{
			fabric.NewDevice(netip.AddrFrom4([4]byte{10, 0, 0, number})), fabric.NewDevice(netip.AddrFrom4([4]byte{10, 0, 1, number})),
		}}
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	defer listener.Close()
	ctx, stop := context.WithCancel(ctx)
	prefiller, ended := host(1), make(chan error)
	go func() { ended <- prefill(ctx, prefiller, listener) }()
	err = decode(ctx, host(2), listener.Addr().String(), out)
	stop()
	return errors.Join(err, <-ended)
}
