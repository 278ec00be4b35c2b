//go:build !linux

package kernel

import (
	"io"
	"net/netip"
	"runtime"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
)

var errNotLinux = fault.Unsupported("RDMA devices need Linux and this is %s: use Linux, or the in-process devices of package rdmatest", runtime.GOOS)

func (host) Devices() ([]Device, error)                      { return nil, nil }
func (host) Open(Device) (File, error)                       { return nil, errNotLinux }
func (host) GIDs(Device, int) ([]abi.GIDEntry, error)        { return nil, errNotLinux }
func (host) Counters(Device, int) (map[string]uint64, error) { return nil, errNotLinux }
func (host) WatchRemoval(Device, func()) (io.Closer, error)  { return nil, errNotLinux }
func (host) Route(netip.Addr, int) (Route, error)            { return Route{}, errNotLinux }
func (host) Interface(int) (Interface, error)                { return Interface{}, errNotLinux }
func (host) Reach(netip.Addr, int, netip.Addr) Reach         { return NoRoute }
func (host) Links() ([]Link, error)                          { return nil, errNotLinux }
func (host) Addresses() ([]IPAddress, error)                 { return nil, nil }
func (host) PKeys(Device, int) ([]uint16, error)             { return nil, errNotLinux }
func (host) Memory() Memory                                  { return Memory{Physical: Unlimited, LockLimit: Unlimited} }
func (host) AdviseHugePages([]byte)                          {}

// CheckHost returns ErrUnsupported, because only Linux has devices.
func CheckHost() error { return errNotLinux }

// HostSetup inspects the host.
func HostSetup() Setup { return Setup{CM: errNotLinux} }
