package pci

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// withPort, in a guest, lends use the serial port of a model. The kernel lets only one caller have a
// port open, so callers queue on a lock of its name in sysfs.
func withPort(portName string, use func(io.ReadWriter) error) error {
	name, err := findPort(portName)
	if err != nil {
		return err
	}
	lock, err := os.Open(name)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return err
	}
	port, err := os.OpenFile(filepath.Join("/dev", filepath.Base(filepath.Dir(name))), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	return errors.Join(use(port), port.Close())
}

func findPort(portName string) (nameFile string, err error) {
	files, err := filepath.Glob("/sys/class/virtio-ports/*/name")
	if err != nil {
		return "", err
	}
	for _, file := range files {
		if name, err := os.ReadFile(file); err == nil && strings.TrimSpace(string(name)) == portName {
			return file, nil
		}
	}
	return "", fmt.Errorf("no port %s: run the test in a guest whose --device is that model", portName)
}
