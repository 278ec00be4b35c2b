package guest

import (
	"fmt"

	"github.com/pureverbs/pureverbs/tests/internal/efa"
)

var efaDriver = &driver{name: "efa", source: "drivers/infiniband/hw/efa", option: "CONFIG_INFINIBAND_EFA"}

func startEFA(c Config) (*machine, error) {
	options := c.EFA
	options.Lockstep = options.Lockstep || c.CountInstructions
	bus, err := efa.Start(options)
	if err != nil {
		return nil, err
	}
	m := modelMachine(c, bus)
	m.setup = "insmod /lib/modules/$(uname -r)/" + efaDriver.file()
	for i := range options.CardCount() {
		m.devices = append(m.devices, fmt.Sprint("efa_", i))
		m.setup += "\nawait test -e /dev/infiniband/" + fmt.Sprint("uverbs", i)
	}
	return m, nil
}
