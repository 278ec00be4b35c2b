//go:build kernel && linux

package conformance

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/pureverbs/pureverbs/internal/test/expect"
	"github.com/pureverbs/pureverbs/internal/test/testbed"
	"github.com/pureverbs/pureverbs/internal/test/testlink"
	"github.com/pureverbs/pureverbs/uverbs"
)

func TestEveryVerbNamesAnExhaustedCgroup(t *testing.T) {
	limit := testlink.InCgroup(t)
	device := testbed.One(t).Device
	pd, cq := must(device.NewPD())(t), must(device.NewCQ(uverbs.CQConfig{}))(t)
	datagrams := must(pd.NewQP(uverbs.QPConfig{Transport: uverbs.UD, SendCQ: cq}))(t)
	spare := must(device.NewCQ(uverbs.CQConfig{}))(t) // on EFA, the first has no room for another queue pair
	region := must(pd.Alloc(4096, 0))(t)

	limit(device.Name() + " hca_object=1")
	features := device.Features()
	for verb, err := range map[string]error{
		"NewPD":      failure(device.NewPD()),
		"NewCQ":      failure(device.NewCQ(uverbs.CQConfig{})),
		"NewQP":      failure(pd.NewQP(uverbs.QPConfig{Transport: uverbs.UD, SendCQ: spare})),
		"NewSRQ":     failure(pd.NewSRQ(uverbs.SRQConfig{})),
		"NewAH":      failure(pd.NewAH(datagrams.Endpoint(), uverbs.AHConfig{})),
		"NewMW":      failure(pd.NewMW()),
		"Alloc":      failure(pd.Alloc(4096, 0)),
		"Register":   failure(pd.Register(make([]byte, 64), 0)),
		"Reregister": region.Reregister(make([]byte, 64), 0),
	} {
		if verb == "NewSRQ" && !features.SRQ || verb == "NewMW" && !features.Windows {
			continue
		}
		t.Run(verb, func(t *testing.T) {
			expect.Error(t, err, syscall.EAGAIN, "the cgroup "+testlink.CgroupDir+" allows hca_object=1 on "+device.Name(), "hca_object=max >")
		})
	}

	limit(device.Name() + " hca_handle=1 hca_object=max")
	expect.Error(t, failure(uverbs.Open(device.Name())), syscall.EAGAIN,
		fmt.Sprintf("the cgroup %s allows hca_handle=1 on %s in its rdma.max, and uses 1", testlink.CgroupDir, device.Name()))
}
