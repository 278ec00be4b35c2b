package perftest

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/pureverbs/pureverbs/uverbs"
)

// A connection is a value of -c, with all that the tests need to know of it.
type connection struct {
	name      string
	number    uint32 // by which perftest knows it
	transport uverbs.Transport
	verbs     []Verb
	reliable  bool
	addressed bool // each request names its peer
	header    int  // bytes before the data of a receive
	// sendInline and writeInline are perftest's defaults in latency tests.
	sendInline, writeInline int
}

var connections = []connection{
	{name: "RC", number: 0, transport: uverbs.RC, verbs: []Verb{Send, Write, Read, Atomic}, reliable: true, sendInline: 236, writeInline: 220},
	{name: "UC", number: 1, transport: uverbs.UC, verbs: []Verb{Send, Write}, sendInline: 236, writeInline: 220},
	{name: "UD", number: 2, transport: uverbs.UD, verbs: []Verb{Send}, addressed: true, header: uverbs.DatagramHeaderSize, sendInline: 188},
	{name: "DC", number: 5, transport: uverbs.DCI, verbs: []Verb{Send, Write, Read, Atomic}, reliable: true, addressed: true, sendInline: 150, writeInline: 150},
	{name: "SRD", number: 6, transport: uverbs.SRD, verbs: []Verb{Send, Write, Read}, reliable: true, addressed: true, sendInline: 32},
}

// connection returns the zero value for a transport that -c does not offer.
func (o *Options) connection() connection {
	if i := slices.IndexFunc(connections, func(c connection) bool { return c.transport == o.Transport }); i >= 0 {
		return connections[i]
	}
	return connection{name: o.Transport.String()}
}

// listWords joins words as in "a, b or c".
func listWords[Word ~string](words []Word, conjunction string) (list string) {
	for i, word := range words {
		switch {
		case i == 0:
		case i == len(words)-1:
			list += " " + conjunction + " "
		default:
			list += ", "
		}
		list += string(word)
	}
	return list
}

func connectionNames(wanted func(connection) bool) string {
	var names []string
	for _, c := range connections {
		if wanted(c) {
			names = append(names, c.name)
		}
	}
	return listWords(names, "or")
}

// Connections lists the values of -c.
func Connections() string { return connectionNames(func(connection) bool { return true }) }

// ParseTransport reads the value of -c, in any case.
func ParseTransport(text string) (uverbs.Transport, error) {
	name := strings.ToUpper(strings.TrimSpace(text))
	for _, c := range connections {
		if name == c.name {
			return c.transport, nil
		}
	}
	if name == "XRC" || name == "RAWETH" {
		return 0, fmt.Errorf("perftest's %s is not supported; use %s", name, Connections())
	}
	return 0, errors.New("want " + Connections())
}

// checkConnection refuses a transport or a verb that the device lacks.
func (h *Host) checkConnection() error {
	o, name := &h.options, h.device.Name()
	switch {
	case !h.device.Supports(o.Transport):
		return fmt.Errorf("%s has no %s; give both ends -c %s", name, o.connection().name, connectionNames(func(c connection) bool { return h.device.Supports(c.transport) }))
	case !h.device.Supports(o.Transport, o.operation()):
		return fmt.Errorf("%s has no %s operations", name, o.Test.Verb)
	}
	return nil
}

// requestLimits asks a queue pair what one request may hold.
func (h *Host) requestLimits() (limits uverbs.OpLimits, err error) {
	pd, err := h.device.NewPD()
	if err != nil {
		return limits, err
	}
	defer pd.Close()
	cq, err := h.device.NewCQ(uverbs.CQConfig{Size: 2})
	if err != nil {
		return limits, err
	}
	defer cq.Close()
	qp, err := pd.NewQP(uverbs.QPConfig{Transport: h.options.Transport, SendCQ: cq, SendDepth: 1, RecvDepth: 1, MaxInline: h.attr.MaxInline, Port: h.port.Number})
	if err != nil {
		return limits, err
	}
	return qp.Limits(h.options.operation()), nil
}
