package uverbs

import "github.com/pureverbs/pureverbs/internal/fault"

// A LimitError says that a setting, a request or a number of objects exceeds a limit. Every package of this module
// reports an exceeded limit with one, which errors.AsType[*LimitError] finds. It has these fields:
//
//	Field string // what is too large: a field of a config or request, such as "MaxSendSGE" or "Inline"
//	Value uint64 // what was asked for; nanoseconds for a duration
//	Limit uint64 // the most that is allowed
//
// It matches [ErrInvalid], or [ErrUnsupported] if the same call works on other devices.
type LimitError = fault.LimitError
