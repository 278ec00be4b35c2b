//go:build !linux

package replace

import (
	"errors"
	"io/fs"
	"os"
)

// Only tests get here, since other systems have no real devices to receive a file with.

func openUnnamed(string) (*os.File, error) { return nil, errors.ErrUnsupported }

func link(*os.File, string) error { return errors.ErrUnsupported }

func syncDir(string) error { return nil }

func (*File) takeOwner(fs.FileInfo) error { return nil }

func copyAttributes(*os.File, string) error { return nil }

func syncFileSystem(*os.Root) error { return nil }
