package uverbs_test

import (
	"encoding/hex"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/uverbs"
)

// Users have stored these forms: they must open in every release.
var storedEndpoints = []struct {
	value        uverbs.Endpoint
	binary, text string
}{
	{
		uverbs.Endpoint{GID: netip.MustParseAddr("10.0.0.1"), LID: 0x102, QPN: 0x030405, PSN: 0xa1b2c3, QKey: 0xd1e2f304, MTU: 4096, MaxReads: 16},
		"6501" + "00000000000000000000ffff0a000001" + "0102" + "00030405" + "00a1b2c3" + "d1e2f304" + "1000" + "10",
		"endpoint1:gid=10.0.0.1,lid=258,qpn=197637,psn=0xa1b2c3,qkey=0xd1e2f304,mtu=4096,reads=16",
	},
	{
		uverbs.Endpoint{GID: netip.MustParseAddr("fe80::1"), QPN: 17},
		"6501" + "fe800000000000000000000000000001" + "0000" + "00000011" + "00000000" + "00000000" + "0000" + "00",
		"endpoint1:gid=fe80::1,lid=0,qpn=17,psn=0x0,qkey=0x0,mtu=0,reads=0",
	},
	{uverbs.Endpoint{}, "6501" + strings.Repeat("00", 33), "endpoint1:gid=::,lid=0,qpn=0,psn=0x0,qkey=0x0,mtu=0,reads=0"},
}

func TestEndpointGoldenForms(t *testing.T) {
	for _, stored := range storedEndpoints {
		binary, err := stored.value.MarshalBinary()
		if got := hex.EncodeToString(binary); err != nil || got != stored.binary {
			t.Errorf("binary form = %s, %v; want %s", got, err, stored.binary)
		}
		if text, err := stored.value.MarshalText(); err != nil || string(text) != stored.text {
			t.Errorf("text form = %s, %v; want %s", text, err, stored.text)
		}
		got := uverbs.Endpoint{LID: 1}
		if err := got.UnmarshalBinary(binary); err != nil || got != stored.value {
			t.Errorf("from %s: %v, %v", stored.binary, got, err)
		}
		for _, text := range []string{stored.text, "\ufeff" + strings.ToUpper(stored.text) + "\r\n", strings.ReplaceAll(stored.text, ",", " , ")} {
			got = uverbs.Endpoint{LID: 1}
			if err := got.UnmarshalText([]byte(text)); err != nil || got != stored.value {
				t.Errorf("from %q: %v, %v", text, got, err)
			}
		}
	}
}

func TestEndpointRefusesBadForms(t *testing.T) {
	sample := storedEndpoints[0]
	for _, c := range []struct{ form, old, bad, want string }{
		{sample.text, "endpoint1", "region1", "does not start with"},
		{sample.text, "endpoint1", "endpoint2", "upgrade"},
		{sample.text, ",reads=16", "", "6 comma-separated fields"},
		{sample.text, "10.0.0.1", "10.0.0", "gid"},
		{sample.text, "197637", "0x1000000", "24 bits"},
		{sample.text, "4096", "1500", "1500"},
		{sample.binary, "6501", "7201", "not a marshalled endpoint"},
		{sample.binary, "6501", "6502", "upgrade"},
		{sample.binary, "d1e2f304", "", "want 35"},
		{sample.binary, "00a1b2c3", "01a1b2c3", "24 bits"},
	} {
		input, unmarshal := []byte(strings.Replace(c.form, c.old, c.bad, 1)), (*uverbs.Endpoint).UnmarshalText
		if binary, err := hex.DecodeString(string(input)); err == nil {
			input, unmarshal = binary, (*uverbs.Endpoint).UnmarshalBinary
		}
		got := storedEndpoints[1].value
		if err := unmarshal(&got, input); err == nil || !strings.Contains(err.Error(), c.want) || got != storedEndpoints[1].value {
			t.Errorf("%q: got %v and %v; want no change and an error with %q", input, got, err, c.want)
		}
	}
}

func TestEndpointNamesTheFieldThatIsTooLarge(t *testing.T) {
	for field, endpoint := range map[string]uverbs.Endpoint{"QPN": {QPN: 1 << 24}, "PSN": {PSN: 1 << 24}, "MaxReads": {MaxReads: 256}} {
		_, err := endpoint.MarshalBinary()
		if limit, is := errors.AsType[*uverbs.LimitError](err); !is || limit.Field != field || limit.Value != limit.Limit+1 {
			t.Errorf("with too large a %s: %v", field, err)
		}
	}
}

func FuzzEndpoint(f *testing.F) {
	for _, stored := range storedEndpoints {
		binary, _ := hex.DecodeString(stored.binary)
		f.Add(binary)
		f.Add([]byte(stored.text))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		var first, viaText, viaBinary uverbs.Endpoint
		if first.UnmarshalBinary(input) != nil && first.UnmarshalText(input) != nil {
			return
		}
		binary, _ := first.MarshalBinary()
		if viaText.UnmarshalText([]byte(first.String())) != nil || viaBinary.UnmarshalBinary(binary) != nil || viaText != first || viaBinary != first {
			t.Fatalf("%v came back as %v from text, and as %v from bytes", first, viaText, viaBinary)
		}
	})
}
