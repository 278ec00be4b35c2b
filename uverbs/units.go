package uverbs

import (
	"cmp"
	"slices"
	"time"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/fault"
)

// Retries is a number of retries: from 1 to 6, or one of the constants. Zero selects the default.
type Retries int

const (
	// NoRetries fails a request if its first attempt fails.
	NoRetries Retries = -1
	// RetryForever never gives up on a peer that has no receive posted. As the number of retries after a timeout,
	// it means 7 on hardware, and no limit on Soft-RoCE.
	RetryForever Retries = 7
)

func (r Retries) code(field string, fallback Retries) (uint8, error) {
	if r < NoRetries {
		return 0, fault.Invalid("%s %d is negative, and is not NoRetries", field, r)
	}
	if r > RetryForever {
		return 0, fault.Exceeded(field, r, RetryForever, "%s is %d, but must be from 1 to 6, NoRetries or RetryForever", field, r)
	}
	return uint8(max(cmp.Or(r, fallback), 0)), nil
}

func retriesOf(code uint8) Retries { return cmp.Or(Retries(code), NoRetries) }

func mtuBytes(code uint8) int {
	if code < abi.MTU256 || code > abi.MTU4096 {
		return 0
	}
	return 256 << (code - abi.MTU256)
}

func mtuCode(bytes int) (uint8, error) {
	for code := uint8(abi.MTU256); code <= abi.MTU4096; code++ {
		if mtuBytes(code) == bytes {
			return code, nil
		}
	}
	return 0, fault.Invalid("MTU is %d, but must be 256, 512, 1024, 2048 or 4096", bytes)
}

const timeoutUnit = 4096 * time.Nanosecond

// maxTimerCode is the largest of the integers that stand for a timer in libibverbs.
const maxTimerCode = 31

func errEncodedTimer(field string, value time.Duration) error {
	return fault.Invalid("%s is %v, which looks like a code of libibverbs; give a duration, or 0 for the default", field, value)
}

func timeoutDuration(code uint8) time.Duration {
	if code == 0 {
		return -1
	}
	return timeoutUnit << code
}

func timeoutCode(timeout time.Duration) (uint8, error) {
	switch {
	case timeout < 0:
		return 0, nil
	case timeout <= maxTimerCode:
		return 0, errEncodedTimer("AckTimeout", timeout)
	}
	for code := uint8(1); code <= maxTimerCode; code++ {
		if timeoutDuration(code) >= timeout {
			return code, nil
		}
	}
	longest := timeoutDuration(maxTimerCode)
	return 0, fault.Exceeded("AckTimeout", timeout, longest, "AckTimeout is %v, but the longest is %v; a negative one waits for ever", timeout, longest)
}

// rnrSteps holds the receiver-not-ready delays in tens of microseconds. The code
// of each is its index plus one, modulo 32: code 0 is the longest.
var rnrSteps = [32]int{
	1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768,
	1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152, 65536,
}

const (
	rnrUnit         = 10 * time.Microsecond
	defaultRNRDelay = 640 * time.Microsecond
)

func rnrDelay(code uint8) time.Duration {
	return rnrUnit * time.Duration(rnrSteps[int(code-1)%len(rnrSteps)])
}

func setRNRDelay(m *modification, delay time.Duration) error {
	index := slices.IndexFunc(rnrSteps[:], func(step int) bool { return time.Duration(step)*rnrUnit >= cmp.Or(delay, defaultRNRDelay) })
	if delay < 0 || index < 0 {
		return fault.OutOfRange("RNRDelay", delay, rnrDelay(0), "RNRDelay is %v, but must be between 0 and %v", delay, rnrDelay(0))
	}
	if delay > 0 && delay <= maxTimerCode {
		return errEncodedTimer("RNRDelay", delay)
	}
	m.AttrMask, m.MinRNRTimer = m.AttrMask|abi.QPAttrMinRNRTimer, uint8((index+1)%len(rnrSteps))
	return nil
}
