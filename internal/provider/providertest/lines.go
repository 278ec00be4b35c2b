package providertest

import (
	"bytes"
	"testing"
	"unsafe"

	"golang.org/x/sys/cpu"
)

// CheckCacheLines runs each role in turn, and fails if two of them change bytes of the
// struct at object that could share a cache line, or if one changes none.
func CheckCacheLines[T any](t *testing.T, object *T, roles ...func()) {
	t.Helper()
	const line = int(unsafe.Sizeof(cpu.CacheLinePad{}))
	memory := unsafe.Slice((*byte)(unsafe.Pointer(object)), unsafe.Sizeof(*object))
	written := make([][]int, len(roles))
	for role, run := range roles {
		before := bytes.Clone(memory)
		run()
		for offset := range memory {
			if memory[offset] != before[offset] {
				written[role] = append(written[role], offset)
			}
		}
		if len(written[role]) == 0 {
			t.Errorf("role %d changes nothing in %T", role, object)
		}
		for other := range role {
			for _, a := range written[role] {
				for _, b := range written[other] {
					if max(a-b, b-a) < line {
						t.Fatalf("in %T, role %d writes byte %d, and role %d byte %d", object, role, a, other, b)
					}
				}
			}
		}
	}
}
