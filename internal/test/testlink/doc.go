// Package testlink gives tests in a guest their own network interfaces, devices
// and namespaces, so that they can break them and leave the guest's alone. It
// needs root, and undoes everything when the test ends.
package testlink
