package session

import (
	"errors"
	"io/fs"
	"testing"

	"github.com/pureverbs/pureverbs/internal/fault"
	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/uverbs"
)

// No guest has a device with an IP address and without a provider, so this tests only the verdict.
func TestAddressOfADeviceWithoutAProviderLacksRDMA(t *testing.T) {
	refusal := fault.Invalid("the address belongs to another device")
	if err := explainOtherDevice(refusal, fault.Unsupported("its driver is irdma")); !lacksRDMA(err) || errors.Is(err, errHiddenDevice) {
		t.Errorf("the listener would not meet over TCP after %v", err)
	}
	for _, opening := range []error{nil, fs.ErrNotExist} {
		expect.Error(t, explainOtherDevice(refusal, opening), uverbs.ErrInvalid, "MeetOverTCP")
	}
}
