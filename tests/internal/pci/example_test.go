package pci_test

import (
	"fmt"

	"github.com/pureverbs/pureverbs/tests/internal/pci"
)

// A model reaches only the memory that QEMU has shared, and reports a driver that names any other.
func ExampleFunction_DMA() {
	function := pci.NewFunction(pci.Identity{}, func(uint64, uint32) {})
	function.AddRAM(0x1000, []byte("guest memory"))
	fmt.Printf("%s\n", function.DMA(0x1006, 6))

	var reports pci.Log
	if function.DMA(0x2000, 8) == nil {
		reports.Misusef("DMA at %#x is outside RAM", 0x2000)
	}
	fmt.Println(reports.TakeMisuse())
	// Output:
	// memory
	// [DMA at 0x2000 is outside RAM]
}
