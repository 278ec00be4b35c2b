//go:build !linux

package pci

import (
	"errors"
	"io"
)

// WithPort fails.
func WithPort(string, func(io.ReadWriter) error) error {
	return errors.New("no control port: the model runs with Linux guests only")
}
