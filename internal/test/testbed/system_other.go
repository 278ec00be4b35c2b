//go:build !linux

package testbed

import "errors"

func dropPackets(bool, ...string) error { return errors.ErrUnsupported }

func kernelObjects() (map[string]map[string]uint64, error) { return nil, errors.ErrUnsupported }

func systemResources() []string { return nil }
