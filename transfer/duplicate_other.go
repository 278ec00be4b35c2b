//go:build !linux

package transfer

import "github.com/pureverbs/pureverbs/internal/fault"

func duplicate(int) (own int, release func() error, err error) {
	return 0, nil, fault.Unsupported("only Linux has dma-bufs")
}
