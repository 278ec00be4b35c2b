//go:build !linux

package kernel

// AwaitPacketHandlers does nothing, because only Linux has devices.
func AwaitPacketHandlers() {}
