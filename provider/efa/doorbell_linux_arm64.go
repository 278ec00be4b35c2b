package efa

// acquireFromDevice keeps later loads behind the one that saw an entry's phase change.
func acquireFromDevice()

// releaseToDevice stores value after every earlier access to ordinary memory.
//
//go:noescape
func releaseToDevice(register *uint32, value uint32)
