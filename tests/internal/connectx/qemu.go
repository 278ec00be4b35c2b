package connectx

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"

	"github.com/pureverbs/pureverbs/tests/internal/connectx/control"
)

// The sockets between the model and QEMU.
const (
	socketInterrupts = iota
	socketControl
	socketProxy // of the first card; those of the others follow
)

// A Model is a running model, waiting for or attached to one QEMU.
//
// QEMU needs RAM from a shared memfd, a virtio-serial bus with a free port, and
// one thread for all its CPUs, as its proxy device is not safe for several.
type Model struct {
	// Files are for QEMU to inherit, in this order. Close them once it has.
	Files []*os.File

	fabric   *fabric
	ours     []*os.File
	serving  sync.WaitGroup
	failures []error // of each card's proxy protocol
}

// Args returns QEMU's arguments, given the descriptor under which it finds Files[0].
func (m *Model) Args(firstFile int) []string {
	var args []string
	for i := range m.fabric.cards {
		args = append(args, "-device", fmt.Sprintf("x-pci-proxy-dev,id=connectx%d,fd=%d", i, firstFile+socketProxy+i))
	}
	return append(args,
		// The proxy raises interrupts only under KVM, so qtest writes the MSI-X messages.
		"-chardev", fmt.Sprintf("socket,id=connectx-msi,fd=%d", firstFile+socketInterrupts),
		"-object", "qtest,id=connectx-msi,chardev=connectx-msi,log=none",
		"-chardev", fmt.Sprintf("socket,id=connectx-control,fd=%d", firstFile+socketControl),
		"-device", "virtserialport,chardev=connectx-control,name="+control.PortName,
	)
}

// Stop releases the model once QEMU has ended. Its error lists the misuse
// reports that no test has taken.
func (m *Model) Stop() error {
	closeAll(m.Files)
	m.serving.Wait()
	closeAll(m.ours)
	m.fabric.mu.Lock()
	defer m.fabric.mu.Unlock()
	var misuse error
	if reports := m.fabric.takeMisuse(); len(reports) > 0 {
		misuse = fmt.Errorf("the ConnectX model was misused:\n\t%s", strings.Join(reports, "\n\t"))
	}
	return errors.Join(append(m.failures, misuse)...)
}

func closeAll(files []*os.File) {
	for _, file := range files {
		file.Close()
	}
}
