//go:build !linux

package kernel

func managementFailed(Device, int) bool { return false }
