//go:build system

package system

import (
	"slices"

	"github.com/pureverbs/pureverbs/tests/internal/connectx"
	"github.com/pureverbs/pureverbs/tests/internal/efa"
	"github.com/pureverbs/pureverbs/tests/internal/guest"
)

// everyLayer takes each public package through a kernel, against C where there is a peer.
var everyLayer = []string{
	"./tests/conformance", "./tests/interop", "./tests/interop/cminterop", "./qp", "./socket", "./tests/e2e/sockets", "./tests/e2e/groups", "./tests/e2e/heaps",
}

// providerPackages is what a variant of the model can affect directly.
var providerPackages = []string{"./tests/conformance", "./tests/conformance/mlx5", "./tests/interop"}

// packageFlags has flags for the tests of packages, by directory.
type packageFlags = map[string][]string

// exhaustiveFlags turn on what packages leave out for lack of time. -large-region has guests of its own.
var exhaustiveFlags = packageFlags{
	"./qp":                {"-thousands"},
	"./socket":            {"-dials=600"},
	"./tests/e2e/groups":  {"-full"},
	"./tests/faults":      {"-every-call"},
	"./tests/e2e/sockets": {"-full-size"},
}

// A boot is a guest, or a cluster of them, and what runs in it.
type boot struct {
	name           string
	config         guest.Config
	exhaustiveOnly bool
	short          bool         // unless exhaustive
	only           []string     // unless exhaustive: the packages to run in place of all with device tests
	filter         []string     // unless exhaustive: flags that select tests
	except         []string     // packages that cannot run there
	fixed          packageFlags // for a guest with one purpose: all that runs there, even if exhaustive
}

var (
	clusterRun     = packageFlags{"./tests/e2e/cluster": {"-timeout=1h"}, "./shmem": {"-run=BetweenHosts"}}
	transferSample = []string{"-run=Large|Scattered|Pages$|BothSides|Refused|FollowsTheData|ZeroConfig"}
	efaRun         = packageFlags{"./tests/conformance": nil, "./tests/conformance/efa": nil, "./tests/e2e/efa": nil, "./tests/e2e/check": nil}
	largeRegionRun = packageFlags{"./tests/faults": {"-run=4GiB", "-large-region"}}
)

// These choose what fits CI's time. The stage "exhaustive" runs the rest.
const (
	// slowTests take seconds each under emulation, mostly in the kernel, and have quicker kin.
	slowTests = "(Reregister|StaleWindow|SharedReceiveQueue|DatagramLimits|EveryTransition)/sysfs|ResizeKeeps|MembersFileMistakes|DoctorOnAMacvlan|RpingServerTells|" +
		"SendsToAStalledPeer|StalledHandshakes|PingpongNotices|CastAcrossACutLink"
	// slowOnTheModel also leaves out what tests only the model, or has run on rxe.
	slowOnTheModel = slowTests + "|PodSends|Pingpong|PairsOver|ReloadUnderTraffic|EveryTestAgainstStock|CutLink|KilledPeer|StoppedServer|SlowReaders|Thousands|" +
		"ClosingTheDevice|WaitMisses|TrafficClassSelects|SourceFollows|SendSucceedsIf|OneCallReceives|ManyGoroutines|^TestFeatures|FatalError"
	slowOnInfiniBand = slowTests + "|PeersAgree|LevelOfOneSide|JustAfterAnEvent|APortThatIsDown|CommandCast|CommandWithout|CommandBench|DoctorWithIPoIB"
	// ringTests are those that a variant of the model can affect most.
	ringTests = "^Test(Operations|LargeTransfers|ScatterGather|Inline|Unsignaled|Fence|Drain|DCOperations|BadRemoteKey|CloseRacesWithPost|" +
		"SameAsLibmlx5|BlueFlame|ErrorCompletions|TransfersAgainstC|AtomicsAgainstC)"
	clusterSample = "^Test(CollectivesBetween|BedHas|ManagementNames|CastAmong|FirstDevices|Names|Wildcard|ListenerOnOne|AutoStays|EveryQueuePair|VLAN|DoctorTakesNames|" +
		"CheckFindsACut|CommandRping|ReadsBesideSends|TransferStops|TransferOutlasts|TransferCommand|JobFollows|LaunchedByOpenMPI)|^TestTutorial$/one_network"
)

// boots lists the guests.
// The mlx5 guests come first, as they leave a core free to build the programs of the others.
var boots = []boot{
	{
		name:   "mlx5-6.1-no-blueflame",
		config: guest.Config{Kernel: "6.1", Device: "mlx5", Model: connectx.Options{NoBlueFlame: true, UAR4K: true}},
		short:  true, only: providerPackages, filter: []string{"-run=" + ringTests}, except: []string{"./link"},
	},
	{
		name:   "mlx5-6.12-delay",
		config: guest.Config{Kernel: "6.12", Device: "mlx5", Model: connectx.Options{Delay: true}},
		short:  true, only: providerPackages, filter: []string{"-run=" + ringTests}, except: []string{"./link", "./tests/interop/stock"},
	},
	{
		name: "mlx5-6.12", config: guest.Config{Kernel: "6.12", Device: "mlx5"}, short: true, filter: []string{"-skip=" + slowOnTheModel}, except: []string{"./link"},
		only: slices.Concat(everyLayer, []string{"./tests/conformance/mlx5", "./tests/interop/stock", "./tests/interop/perftest", "./provider/mlx5/mlx5dv", "./s3rdma", "./tests/interop/s3"}),
	},
	{
		name:   "mlx5-6.12-dma-buf",
		config: guest.Config{Kernel: "6.12", Device: "mlx5", Model: connectx.Options{DMABuf: true, NoDC: true}},
		fixed:  packageFlags{"./tests/conformance/mlx5": {"-run=TestDMABuf", "-dma-buf"}, "./tests/interop/s3": {"-run=TestDCIsFound", "-no-dc"}},
	},
	{
		name:   "mlx5-6.12-two-cards",
		config: guest.Config{Kernel: "6.12", Device: "mlx5", Model: connectx.Options{Cards: 2}},
		fixed: packageFlags{
			"./tests/interop/stock": {"-run=TestTwoEthernetCards"}, "./transfer": {"-run=Large|Scattered|Refused|ZeroConfig"},
			"./tests/e2e/check": {"-run=Corrupt"}, "./tests/e2e/groups": {"-run=Nearest", "-two-cards"},
		},
	},
	{
		// The port is only a limited member of the first partition, as subnet managers often make it.
		name: "mlx5-6.12-infiniband",
		config: guest.Config{Kernel: "6.12", Device: "mlx5", Model: connectx.Options{
			Cards: 2, InfiniBand: &connectx.Subnet{PKeys: []uint16{0x7fff, 0x8001}, ServiceLevel: 3},
		}},
		short: true, filter: []string{"-skip=" + slowOnInfiniBand},
		fixed: packageFlags{
			"./tests/e2e/infiniband": nil,
			"./tests/e2e/check":      nil,
			"./tests/conformance":    {"-run=^Test(Operations|Datagram|Multicast|Device|Endpoints|EveryTransition|ZeroConfigs|ConnectToItself|VanishedPeer|UnreliableConnection|DCOperations)"},
			"./tests/interop/s3":     nil,
			"./tests/interop/stock":  {"-run=TestInfiniBand"},
		},
	},
	{
		name:   "mlx5-6.12-counts",
		config: guest.Config{Kernel: "6.12", Device: "mlx5", CountInstructions: true},
		fixed:  packageFlags{"./tests/bench": {"-run=TestCounts", "-rows=."}},
	},
	{
		name: "efa-6.12", config: guest.Config{Device: "efa"}, short: true, filter: []string{"-skip=" + slowTests},
		fixed: packageFlags{
			"./tests/conformance": nil, "./tests/conformance/efa": nil, "./tests/e2e/efa": nil, "./tests/interop/perftest": {"-run=SRD"}, "./transfer": transferSample,
			"./tests/e2e/check": nil,
		},
	},
	{
		name: "efa-6.12-first-generation", config: guest.Config{Device: "efa", EFA: efa.Options{NoWrites: true, NoInterrupts: true}}, short: true,
		fixed: packageFlags{"./tests/conformance": {"-run=SRD|EFA|Wait"}, "./tests/conformance/efa": {"-run=Same/SRD"}, "./transfer": transferSample},
	},
	{
		name: "efa-6.12-counts", config: guest.Config{Device: "efa", CountInstructions: true},
		fixed: packageFlags{"./tests/bench": {"-run=TestCounts", "-rows=^(read, 4 KiB|send, 64 B|UD send, 8 B inline);"}},
	},
	{name: "rxe-6.12", config: guest.Config{Kernel: "6.12", Device: "rxe", NUMA: true}, short: true, filter: []string{"-skip=" + slowTests}},
	{
		name: "rxe-6.1", config: guest.Config{Kernel: "6.1", Device: "rxe"}, short: true, filter: []string{"-skip=" + slowTests},
		only: []string{"./tests/conformance", "./tests/interop/cminterop", "./internal/kernel", "./link"},
	},
	{
		name: "rxe-6.12-race", config: guest.Config{Kernel: "6.12", Device: "rxe", Race: true},
		short: true, only: []string{"./tests/conformance", "./qp"}, filter: []string{"-run=Race|Goroutine|Waiters|Close|Cancel"},
	},
	{name: "cluster", config: guest.Config{Kernel: "6.12,6.1", Hosts: 3, Rails: 2}, fixed: clusterRun, filter: []string{"-run=" + clusterSample}},

	{name: "rxe-newest", exhaustiveOnly: true, config: guest.Config{Kernel: "newest", Device: "rxe"}},
	{name: "mlx5-newest", exhaustiveOnly: true, config: guest.Config{Kernel: "newest", Device: "mlx5"}, except: []string{"./link"}},
	{name: "mlx5-6.12-check", exhaustiveOnly: true, config: guest.Config{Device: "mlx5", Model: connectx.Options{Cards: 2}}, fixed: packageFlags{"./tests/e2e/check": nil}},
	{name: "efa-6.1", exhaustiveOnly: true, config: guest.Config{Kernel: "6.1", Device: "efa"}, fixed: efaRun},
	{name: "efa-6.12-only-sends", exhaustiveOnly: true, config: guest.Config{Device: "efa", EFA: efa.Options{NoReads: true}}, fixed: efaRun},
	{
		name: "efa-6.12-every-count", exhaustiveOnly: true, config: guest.Config{Device: "efa", CountInstructions: true},
		fixed: packageFlags{"./tests/bench": {"-run=TestCounts", "-rows=."}},
	},
	{name: "cluster-newest", exhaustiveOnly: true, config: guest.Config{Kernel: "newest,6.1,6.12", Hosts: 4, Rails: 2}, fixed: clusterRun},
	{
		name: "rxe-5.10", exhaustiveOnly: true, config: guest.Config{Kernel: "5.10", Tags: []string{"oldkernel"}},
		fixed: packageFlags{"./tests/guest/system": {"-run=TestOldSoftRoCE"}},
	},
	// The rxe of 6.12 cannot address a region this large.
	{name: "rxe-6.1-large-region", exhaustiveOnly: true, config: guest.Config{Kernel: "6.1", MemoryMiB: 6144}, fixed: largeRegionRun},
	{name: "mlx5-6.12-large-region", exhaustiveOnly: true, config: guest.Config{Device: "mlx5", MemoryMiB: 6144}, fixed: largeRegionRun},

	{name: "arm64-rxe-6.12", config: guest.Config{Arch: "arm64", Kernel: "6.12", Device: "rxe", NUMA: true}},
	{name: "arm64-rxe-6.1", config: guest.Config{Arch: "arm64", Kernel: "6.1", Device: "rxe"}, short: true, only: everyLayer},
}
