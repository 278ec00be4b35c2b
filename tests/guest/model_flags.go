package main

import "flag"

// addModelFlags adds the flags that choose a variant of the ConnectX model.
func (r *request) addModelFlags(flags *flag.FlagSet) {
	c := &r.config
	flags.BoolVar(&c.Model.NoBlueFlame, "no-blueflame", false, "mlx5: a device without BlueFlame")
	flags.BoolVar(&c.Model.Delay, "delay", false, "mlx5: execute each request 1 ms after its doorbell")
	flags.BoolVar(&c.Model.Lockstep, "lockstep", false, "mlx5: hold the guest while the device works; implied by --count-instructions")
	flags.BoolVar(&c.Model.UAR4K, "uar-4k", false, "mlx5: a device that claims 4 KiB UARs")
	flags.BoolVar(&c.Model.DMABuf, "dma-buf", false, "mlx5: a device on which the driver can register a dma-buf")
	flags.BoolVar(&r.trace, "trace", false, "mlx5: print every command and request on standard error")
}
