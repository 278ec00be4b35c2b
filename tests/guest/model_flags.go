package main

import (
	"flag"
	"log"
	"os"
	"strings"

	"github.com/pureverbs/pureverbs/tests/internal/connectx"
)

// addModelFlags adds the flags that choose a variant of a device model.
func (r *request) addModelFlags(flags *flag.FlagSet) {
	c := &r.config
	flags.Func("infiniband", "mlx5: InfiniBand ports, given as `PKEY,...[,grh][,slN]`: hexadecimal partition keys, whether a GRH is required, and the service level of paths",
		func(list string) (err error) {
			c.Model.InfiniBand, err = connectx.ParseSubnet(list)
			return err
		})
	flags.IntVar(&r.cards, "cards", 0, "the `number` of cards: 1, the default, or 2 of mlx5; 1 to 4 of efa, which has 2 by default")
	flags.IntVar(&c.Model.UARs, "uars", 0, "mlx5: limit each card to this `number` of UARs, the kernel's included")
	flags.BoolVar(&c.Model.NoBlueFlame, "no-blueflame", false, "mlx5: a device without BlueFlame")
	flags.BoolVar(&c.Model.NoDC, "no-dc", false, "mlx5: a device without the DC transport")
	flags.BoolVar(&c.Model.Delay, "delay", false, "mlx5: execute each request 1 ms after its doorbell")
	flags.BoolVar(&r.lockstep, "lockstep", false, "mlx5, efa: hold the guest while the device works; implied by --count-instructions")
	flags.BoolVar(&c.Model.UAR4K, "uar-4k", false, "mlx5: a device that claims 4 KiB UARs")
	flags.BoolVar(&c.Model.DMABuf, "dma-buf", false, "mlx5: a device on which the driver can register a dma-buf")
	flags.BoolVar(&r.trace, "trace", false, "mlx5, efa: print every command and request on standard error")
	flags.Func("without", "efa: a device that lacks the `features` in a comma-separated list of writes, reads and interrupts", c.EFA.Withdraw)
}

// applyModelFlags gives the flags that both models have to the one that was chosen.
func (r *request) applyModelFlags() {
	var trace *log.Logger
	if r.trace {
		trace = log.New(os.Stderr, "", log.Lmicroseconds)
	}
	if c := &r.config; strings.EqualFold(c.Device, "efa") {
		c.EFA.Cards, c.EFA.Lockstep, c.EFA.Trace = r.cards, r.lockstep, trace
	} else {
		c.Model.Cards, c.Model.Lockstep, c.Model.Trace = r.cards, r.lockstep, trace
	}
}
