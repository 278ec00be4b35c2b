package pci

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
)

// A Device is one card of a model. Its methods are called with the model's lock.
type Device interface {
	Function() *Function
	// Read and Write are the guest's accesses to a BAR, apart from the MSI-X table. The guest stands still meanwhile.
	Read(bar int, offset, size uint64) uint64
	Write(bar int, offset uint64, data []byte)
	// Settle does the work that a Write has left.
	Settle()
	// Reset is a reset of the bus. After Halt, the device touches no memory.
	Reset()
	Halt()
}

// A Model is some cards on one fabric.
type Model struct {
	Name  string // as errors call it
	Lock  sync.Locker
	Log   *Log
	Cards []Device
	// Lockstep holds the guest until Settle has returned, so that a clock that counts instructions sees a device that takes no time.
	Lockstep bool
	// Control serves the other end of the guest's serial port PortName, until that ends.
	Control  func(io.ReadWriter)
	PortName string
}

// The sockets between a model and QEMU.
const (
	socketInterrupts = iota
	socketControl
	socketProxy // of the first card; those of the others follow
)

// A Bus is a running model, waiting for or attached to one QEMU.
//
// QEMU needs RAM from a shared memfd, a virtio-serial bus with a free port, and
// one thread for all its CPUs, as its proxy device is not safe for several.
type Bus struct {
	// Files are for QEMU to inherit, in this order. Close them once it has.
	Files []*os.File

	model    Model
	ours     []*os.File
	serving  sync.WaitGroup
	failures []error // of each card's proxy protocol
}

// Args returns QEMU's arguments, given the descriptor under which it finds Files[0].
func (b *Bus) Args(firstFile int) []string {
	var args []string
	for i := range b.model.Cards {
		args = append(args, "-device", fmt.Sprintf("x-pci-proxy-dev,id=model%d,fd=%d", i, firstFile+socketProxy+i))
	}
	return append(args,
		// The proxy raises interrupts only under KVM, so qtest writes the MSI-X messages.
		"-chardev", fmt.Sprintf("socket,id=model-msi,fd=%d", firstFile+socketInterrupts),
		"-object", "qtest,id=model-msi,chardev=model-msi,log=none",
		"-chardev", fmt.Sprintf("socket,id=model-control,fd=%d", firstFile+socketControl),
		"-device", "virtserialport,chardev=model-control,name="+b.model.PortName,
	)
}

// Stop releases the model once QEMU has ended. Its error lists the misuse reports that no test has taken.
func (b *Bus) Stop() error {
	closeAll(b.Files)
	b.serving.Wait()
	closeAll(b.ours)
	b.model.Lock.Lock()
	defer b.model.Lock.Unlock()
	return errors.Join(append(b.failures, b.model.Log.verdict(b.model.Name))...)
}

func closeAll(files []*os.File) {
	for _, file := range files {
		file.Close()
	}
}
