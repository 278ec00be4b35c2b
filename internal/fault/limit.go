package fault

import "fmt"

// A LimitError says that a value exceeds its limit. Package uverbs exports it.
type LimitError struct {
	// Field is the setting or quantity that is too large, such as "MaxSendSGE" or "Len".
	Field string
	// Value is what was asked for, and Limit the most that is allowed. A duration counts in nanoseconds.
	Value, Limit uint64

	explained
}

type integer interface {
	~int | ~int64 | ~uint8 | ~uint16 | ~uint32 | ~uint64
}

// Exceeded returns a *LimitError that matches ErrInvalid and reads as the formatted text.
func Exceeded[V, L integer](field string, value V, limit L, format string, args ...any) error {
	return ExceededAs(ErrInvalid, field, value, limit, format, args...)
}

// ExceededAs is Exceeded for an error that matches cause.
func ExceededAs[V, L integer](cause error, field string, value V, limit L, format string, args ...any) error {
	return &LimitError{field, uint64(value), uint64(limit), explained{fmt.Sprintf(format, args...), cause}}
}

// OutOfRange returns the error for a value that the caller has found outside its range:
// Exceeded if it is above limit, and Invalid if it is too small.
func OutOfRange[T integer](field string, value, limit T, format string, args ...any) error {
	if value > limit {
		return Exceeded(field, value, limit, format, args...)
	}
	return Invalid(format, args...)
}
