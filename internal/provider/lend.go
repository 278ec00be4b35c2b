package provider

import "unsafe"

// Lend returns s, hidden from escape analysis, so that it and what it points at can stay on the
// caller's stack although an interface's method gets it. That method must keep no pointer to either.
//
// The address is an integer only within one expression, which has no call at which a stack could move.
//
//go:nocheckptr
func Lend[T any](s []T) []T {
	hidden := struct {
		data     unsafe.Pointer
		len, cap int
	}{unsafe.Add(nil, uintptr(unsafe.Pointer(unsafe.SliceData(s)))), len(s), len(s)}
	return *(*[]T)(unsafe.Pointer(&hidden))
}
