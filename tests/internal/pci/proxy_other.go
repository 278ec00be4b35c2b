//go:build !linux

package pci

import "errors"

// Start starts a model. It works on Linux only.
func Start(func(Signal) Model) (*Bus, error) {
	return nil, errors.New("a device model attaches to QEMU on Linux only")
}
