//go:build !linux

package connectx

import "errors"

// Start starts a model. It works on Linux only.
func Start(Options) (*Model, error) {
	return nil, errors.New("the ConnectX model attaches to QEMU on Linux only")
}
