package perftest

import (
	"strings"
	"testing"

	"github.com/pureverbs/pureverbs/rdmatest"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestEveryTestOnSRD(t *testing.T) {
	for _, test := range Tests() {
		if test.Verb == Atomic {
			continue
		}
		t.Run(test.String(), func(t *testing.T) {
			p := succeed(t, options(test, func(o *Options) {
				o.Transport, o.Events = uverbs.SRD, test.Verb == Send // two ends that spin would starve the device
				if !test.Latency {
					o.QPs, o.PostList, o.TxDepth = 2, 4, 8
				}
			}))
			report := p.client.report
			checkResult(t, p.client.host.options, report.Results[0])
			if s := report.Settings; s.Connection != "SRD" || s.CQMod != 1 || s.LinkLayer != "Unspecified" {
				t.Errorf("settings %+v", s)
			}
		})
	}
}

func TestWhatAnEFALacksIsRefused(t *testing.T) {
	device := rdmatest.NewFabric(t).NewEFA(serverAddr, rdmatest.EFAConfig{NoWrites: true})
	for want, change := range map[string]func(*Options){
		"has no RC; give both ends -c UD or SRD":        func(o *Options) { o.Transport = uverbs.RC },
		"has no write operations":                       func(o *Options) { o.Test.Verb = Write },
		"-c SRD is only for send, write and read tests": func(o *Options) { o.Test.Verb = Atomic },
		"holds at most 8928 bytes":                      func(o *Options) { o.Size = 8929 },
		"at most 32 bytes inline":                       func(o *Options) { o.Inline = 33 },
	} {
		o := Defaults(Test{Verb: Send})
		o.Transport = uverbs.SRD
		change(&o)
		if _, err := Prepare(device, o); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestEveryTestOnDC(t *testing.T) {
	for _, test := range Tests() {
		for _, both := range []bool{false, !test.Latency} {
			o := options(test, func(o *Options) {
				o.Transport, o.Bidirectional = uverbs.DCI, both
				if both {
					o.QPs = 3
				}
			})
			client := &succeed(t, o).client
			checkResult(t, client.host.options, client.report.Results[0])
			if got := client.report.Settings.Connection; got != "DC" {
				t.Errorf("%v reports the connection %s", test, got)
			}
		}
	}
}
