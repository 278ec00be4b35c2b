//go:build !linux

package pci

import (
	"errors"
	"io"
)

// withPort fails.
func withPort(string, func(io.ReadWriter) error) error {
	return errors.New("no control port: the model runs with Linux guests only")
}
