// Package bridge lets other packages of this module reach into package uverbs,
// which would otherwise have to export back doors to everybody.
//
// It cannot import uverbs, so the types are parameters. A package that imports
// uverbs gets the hooks with
//
//	var verbs = bridge.Get[uverbs.Device, uverbs.PD, uverbs.CQ, uverbs.QP]()
package bridge

import (
	"net/netip"
	"time"

	"github.com/pureverbs/pureverbs/internal/kernel"
	"github.com/pureverbs/pureverbs/internal/provider"
	"github.com/pureverbs/pureverbs/internal/region"
)

// Hooks are the private operations of package uverbs.
type Hooks[Device, PD, CQ, QP any] struct {
	// Open is uverbs.Open on any System.
	Open func(system kernel.System, name string) (*Device, error)
	// OpenFor is uverbs.OpenFor on any System.
	OpenFor func(system kernel.System, peer netip.Addr) (*Device, error)
	// Drivers is the list of providers itself, so that a test can wrap one before it opens a device.
	Drivers []provider.Driver
	// Kernel returns a device's System and its identity there.
	Kernel func(*Device) (kernel.System, kernel.Device)
	// Caps returns what a device's provider says of it.
	Caps func(*Device) *provider.Caps
	// AckTimeout returns the default timeout of a connection whose path calls for the encoded one.
	AckTimeout func(device *Device, suggested uint8) time.Duration

	// Regions returns the index of a PD's open regions.
	Regions func(*PD) *region.Index

	// OnEvent has the CQ call take after each of its events, and when it fails or closes. That runs under
	// no lock, but must not close the CQ. The order that misses nothing is Arm and then Poll.
	OnEvent func(cq *CQ, take func())
	Arm     func(*CQ) error

	// Queues returns the provider's side of an open queue pair and of its CQs.
	Queues func(*QP) (qp provider.QP, sendCQ, recvCQ provider.CQ, err error)
}

// registered is a *Hooks, of types that only uverbs and its importers can name.
var registered any

// Set is called once, when package uverbs is initialized.
func Set[Device, PD, CQ, QP any](hooks *Hooks[Device, PD, CQ, QP]) { registered = hooks }

// Get returns the hooks. It panics unless the types are those of package uverbs.
func Get[Device, PD, CQ, QP any]() *Hooks[Device, PD, CQ, QP] {
	return registered.(*Hooks[Device, PD, CQ, QP])
}
