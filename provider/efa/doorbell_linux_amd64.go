package efa

// On amd64, loads keep their order, and a store to a register follows every earlier access to ordinary memory.

func acquireFromDevice() {}

func releaseToDevice(register *uint32, value uint32) { *register = value }
