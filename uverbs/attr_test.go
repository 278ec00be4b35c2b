package uverbs

import (
	"testing"

	"github.com/pureverbs/pureverbs/abi"
	"github.com/pureverbs/pureverbs/internal/provider"
)

func TestOnDemandPagingNeedsEveryOperationOnRC(t *testing.T) {
	const all = abi.ODPSupportSend | abi.ODPSupportRecv | abi.ODPSupportWrite | abi.ODPSupportRead
	for caps, want := range map[abi.ODPCaps]bool{
		{GeneralCaps: abi.ODPSupport, RCODPCaps: all}:                        true,
		{GeneralCaps: abi.ODPSupport, RCODPCaps: all | abi.ODPSupportAtomic}: true,
		{GeneralCaps: abi.ODPSupport, RCODPCaps: all &^ abi.ODPSupportRead}:  false,
		{GeneralCaps: abi.ODPSupport, UDODPCaps: all}:                        false,
		{RCODPCaps: all}: false,
	} {
		if got := newFeatures(&abi.ExQueryDeviceResp{ODPCaps: caps}, provider.Caps{}).OnDemandPaging; got != want {
			t.Errorf("OnDemandPaging is %t for %+v", got, caps)
		}
		if newFeatures(&abi.ExQueryDeviceResp{ODPCaps: caps}, provider.Caps{FaultyOnDemandPaging: true}).OnDemandPaging {
			t.Errorf("a faulty driver has OnDemandPaging for %+v", caps)
		}
	}
}
