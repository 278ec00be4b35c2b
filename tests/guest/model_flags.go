package main

import (
	"flag"

	"github.com/pureverbs/pureverbs/tests/internal/connectx"
)

// addModelFlags adds the flags that choose a variant of the ConnectX model.
func (r *request) addModelFlags(flags *flag.FlagSet) {
	c := &r.config
	flags.Func("infiniband", "mlx5: InfiniBand ports, given as `PKEY,...[,grh][,slN]`: hexadecimal partition keys, whether a GRH is required, and the service level of paths",
		func(list string) (err error) {
			c.Model.InfiniBand, err = connectx.ParseSubnet(list)
			return err
		})
	flags.IntVar(&c.Model.Cards, "cards", 0, "mlx5: the `number` of cards, 1 or 2")
	flags.IntVar(&c.Model.UARs, "uars", 0, "mlx5: limit each card to this `number` of UARs, the kernel's included")
	flags.BoolVar(&c.Model.NoBlueFlame, "no-blueflame", false, "mlx5: a device without BlueFlame")
	flags.BoolVar(&c.Model.Delay, "delay", false, "mlx5: execute each request 1 ms after its doorbell")
	flags.BoolVar(&c.Model.Lockstep, "lockstep", false, "mlx5: hold the guest while the device works; implied by --count-instructions")
	flags.BoolVar(&c.Model.UAR4K, "uar-4k", false, "mlx5: a device that claims 4 KiB UARs")
	flags.BoolVar(&c.Model.DMABuf, "dma-buf", false, "mlx5: a device on which the driver can register a dma-buf")
	flags.BoolVar(&r.trace, "trace", false, "mlx5: print every command and request on standard error")
}
