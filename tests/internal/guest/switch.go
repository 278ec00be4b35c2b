package guest

import (
	"bufio"
	"encoding/binary"
	"io"
	"sync"
)

const (
	lengthSize     = 4  // QEMU sends each frame's length ahead of it, in big-endian order
	ethernetHeader = 14 // destination, source and type
	// portQueue is how many frames may wait for a host. It is deep enough
	// to lose only those for a host that has stopped taking them.
	portQueue = 16384
)

type macAddress [6]byte

// An ethernetSwitch joins the cards of one network. It learns addresses, passes
// VLAN tags through, and never lets one host hold up the traffic between others.
type ethernetSwitch struct {
	mu      sync.Mutex
	ports   map[switchPort]bool
	learned map[macAddress]switchPort
}

// A switchPort queues the frames for one card, each behind its length.
type switchPort chan []byte

func newEthernetSwitch() *ethernetSwitch {
	return &ethernetSwitch{ports: map[switchPort]bool{}, learned: map[macAddress]switchPort{}}
}

// serve carries a card's frames until its end of the cable is closed.
func (s *ethernetSwitch) serve(cable io.ReadWriteCloser) {
	port := make(switchPort, portQueue)
	s.mu.Lock()
	s.ports[port] = true
	s.mu.Unlock()

	var transmitter sync.WaitGroup
	transmitter.Go(func() { port.transmit(cable) })
	for in := bufio.NewReaderSize(cable, 64<<10); ; {
		frame, err := readFrame(in)
		if err != nil {
			break
		}
		s.forward(port, frame)
	}

	s.mu.Lock()
	delete(s.ports, port)
	s.mu.Unlock()
	close(port)
	cable.Close()
	transmitter.Wait()
}

// readFrame returns the next frame with its length still ahead of it.
func readFrame(in *bufio.Reader) ([]byte, error) {
	length, err := in.Peek(lengthSize)
	if err != nil {
		return nil, err
	}
	frame := make([]byte, lengthSize+int(binary.BigEndian.Uint32(length)))
	_, err = io.ReadFull(in, frame)
	return frame, err
}

func (s *ethernetSwitch) forward(from switchPort, frame []byte) {
	header := frame[lengthSize:]
	if len(header) < ethernetHeader {
		return
	}
	destination, source := macAddress(header), macAddress(header[len(macAddress{}):])
	s.mu.Lock()
	defer s.mu.Unlock()
	s.learned[source] = from
	known := s.learned[destination] // never a multicast address, as none is a source
	for port := range s.ports {
		if port == from || s.ports[known] && port != known {
			continue
		}
		select {
		case port <- frame:
		default:
		}
	}
}

func (p switchPort) transmit(cable io.Writer) {
	// A write fails only once the card is gone, which serve notices.
	out := bufio.NewWriterSize(cable, 64<<10)
	for frame := range p {
		_, _ = out.Write(frame)
		if len(p) == 0 {
			_ = out.Flush()
		}
	}
}
