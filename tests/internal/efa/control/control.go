// Package control lets a test inside a guest steer and observe the EFA model. In a
// guest without the model every call returns an error. Card 1 is the device efa_1.
package control

import (
	"fmt"

	"github.com/pureverbs/pureverbs/tests/internal/pci"
)

// PortName is the name of the guest's virtio serial port.
const PortName = "efa.control"

// A Verb says what a request asks for.
type Verb string

// The verbs.
const (
	VerbBlock   Verb = "block"
	VerbCorrupt Verb = "corrupt"
	VerbMisuse  Verb = "misuse"
	VerbRecord  Verb = "record"
)

// A Request goes from the guest to the model.
type Request struct {
	Verb   Verb
	Card   int
	QPN    uint16
	On     bool
	Number int
}

// A Reply is the model's answer.
type Reply struct {
	WasOn     bool
	Misuse    []string
	Recording *Recording
}

// A Recording is what software has given one QP, oldest first.
type Recording struct {
	// Sends has each request's 64 bytes, and Receives each descriptor's 16.
	Sends, Receives [][]byte
	// SendDoorbells and ReceiveDoorbells have the values that were stored there.
	SendDoorbells, ReceiveDoorbells []uint32
}

// Block drops every packet to and from a card, even its own, as a security group without the rule for EFA does.
func Block(card int, on bool) error {
	_, err := call(Request{Verb: VerbBlock, Card: card, On: on})
	return err
}

// Corrupt has a card change one byte in the nth long packet of data that leaves it from now on, without any error.
// Zero withdraws the order. The result says whether an earlier order was still waiting for its packet.
func Corrupt(card, n int) (wasWaiting bool, err error) {
	reply, err := call(Request{Verb: VerbCorrupt, Card: card, Number: n})
	return reply.WasOn, err
}

// TakeMisuse returns and forgets the misuse reports, so that they do not fail the run.
func TakeMisuse() ([]string, error) {
	reply, err := call(Request{Verb: VerbMisuse})
	return reply.Misuse, err
}

// Record returns what a QP was given while work ran.
func Record(card int, qpn uint16, work func()) (*Recording, error) {
	if _, err := call(Request{Verb: VerbRecord, Card: card, QPN: qpn, On: true}); err != nil {
		return nil, err
	}
	work()
	reply, err := call(Request{Verb: VerbRecord, Card: card, QPN: qpn})
	return reply.Recording, err
}

func call(request Request) (Reply, error) {
	reply, err := pci.Call[Reply](PortName, request)
	if err != nil {
		return reply, fmt.Errorf("EFA model: %s: %w", request.Verb, err)
	}
	return reply, nil
}
