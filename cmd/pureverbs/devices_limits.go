package main

import "github.com/pureverbs/pureverbs/uverbs"

// listedLimits is uverbs.DeviceAttr with its keys in JSON.
type listedLimits struct {
	VendorID           uint32 `json:"vendor_id"`
	PartID             uint32 `json:"part_id"`
	Ports              int    `json:"ports"`
	MaxPDs             int    `json:"max_pds"`
	MaxMRs             int    `json:"max_mrs"`
	MaxMRSize          uint64 `json:"max_mr_size"`
	MaxMWs             int    `json:"max_mws"`
	MaxAHs             int    `json:"max_ahs"`
	MaxCQs             int    `json:"max_cqs"`
	MaxCQSize          int    `json:"max_cq_size"`
	Vectors            int    `json:"vectors"`
	MaxQPs             int    `json:"max_qps"`
	MaxDepth           int    `json:"max_depth"`
	MaxSGE             int    `json:"max_sge"`
	MaxInline          int    `json:"max_inline"`
	MaxReadsIssued     int    `json:"max_reads_issued"`
	MaxReadsServed     int    `json:"max_reads_served"`
	MaxSRQs            int    `json:"max_srqs"`
	MaxSRQDepth        int    `json:"max_srq_depth"`
	MaxSRQSGE          int    `json:"max_srq_sge"`
	MaxMulticastGroups int    `json:"max_multicast_groups"`
}

func listLimits(a uverbs.DeviceAttr) *listedLimits {
	return &listedLimits{
		VendorID: a.VendorID, PartID: a.PartID, Ports: a.Ports, MaxPDs: a.MaxPDs,
		MaxMRs: a.MaxMRs, MaxMRSize: a.MaxMRSize, MaxMWs: a.MaxMWs, MaxAHs: a.MaxAHs,
		MaxCQs: a.MaxCQs, MaxCQSize: a.MaxCQSize, Vectors: a.Vectors, MaxQPs: a.MaxQPs,
		MaxDepth: a.MaxDepth, MaxSGE: a.MaxSGE, MaxInline: a.MaxInline, MaxReadsIssued: a.MaxReadsIssued,
		MaxReadsServed: a.MaxReadsServed, MaxSRQs: a.MaxSRQs, MaxSRQDepth: a.MaxSRQDepth, MaxSRQSGE: a.MaxSRQSGE,
		MaxMulticastGroups: a.MaxMulticastGroups,
	}
}

// listedFeatures is uverbs.Features with its keys in JSON.
type listedFeatures struct {
	Ordered        bool `json:"ordered"`
	Interrupts     bool `json:"interrupts"`
	Reads          bool `json:"reads"`
	Writes         bool `json:"writes"`
	CQResize       bool `json:"cq_resize"`
	Atomics        bool `json:"atomics"`
	Flush          bool `json:"flush"`
	AtomicWrite    bool `json:"atomic_write"`
	Windows        bool `json:"windows"`
	Multicast      bool `json:"multicast"`
	SRQ            bool `json:"srq"`
	SRQResize      bool `json:"srq_resize"`
	Pause          bool `json:"pause"`
	OnDemandPaging bool `json:"on_demand_paging"`
	DMABuf         bool `json:"dma_buf"`
	Timestamps     bool `json:"timestamps"`
}

func listFeatures(f uverbs.Features) *listedFeatures {
	return &listedFeatures{
		Ordered: f.Ordered, Interrupts: f.Interrupts, Reads: f.Reads, Writes: f.Writes, CQResize: f.CQResize,
		Atomics: f.Atomics, Flush: f.Flush, AtomicWrite: f.AtomicWrite, Windows: f.Windows,
		Multicast: f.Multicast, SRQ: f.SRQ, SRQResize: f.SRQResize, Pause: f.Pause,
		OnDemandPaging: f.OnDemandPaging, DMABuf: f.DMABuf, Timestamps: f.Timestamps,
	}
}
