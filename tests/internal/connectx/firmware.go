package connectx

import "github.com/pureverbs/pureverbs/tests/internal/connectx/ifc"

type handler func(*device, *command) status

// handlers holds every command that the device knows, but for QP transitions.
var handlers = map[ifc.Opcode]handler{
	ifc.OpEnableHCA: accept, ifc.OpDisableHCA: accept, ifc.OpInitHCA: accept, ifc.OpTeardownHCA: accept,
	ifc.OpSetISSI: accept, ifc.OpNop: accept,
	ifc.OpQueryISSI:            answer(ifc.Values{ifc.QueryISSIOutSupportedISSIDw0: 1 << 1}),
	ifc.OpQuerySpecialContexts: answer(ifc.Values{ifc.QuerySpecialContextsOutTerminateScatterListMkey: endOfList}),
	ifc.OpQueryAdapter:         (*device).queryAdapter,
	ifc.OpQueryPages:           (*device).queryPages,
	ifc.OpManagePages:          (*device).managePages,
	ifc.OpQueryHCACap:          (*device).queryCap,
	ifc.OpSetHCACap:            (*device).setCap,

	ifc.OpQueryVportState:       answer(ifc.Values{ifc.QueryVportStateOutAdminState: 1, ifc.QueryVportStateOutState: 1}),
	ifc.OpQueryHCAVportPkey:     (*device).queryPkey,
	ifc.OpQueryHCAVportContext:  (*device).queryInfiniBandPort,
	ifc.OpModifyHCAVportContext: accept,
	ifc.OpQueryHCAVportGID:      (*device).queryGID,
	ifc.OpQueryNICVportContext:  (*device).queryVport,
	ifc.OpModifyNICVportContext: (*device).modifyVport,
	ifc.OpSetRoCEAddress:        (*device).setAddress,
	ifc.OpAccessReg:             (*device).accessRegister,
	ifc.OpAttachToMCG:           (*device).attach,
	ifc.OpDetachFromMCG:         (*device).detach,
	ifc.OpQueryVportCounter:     (*device).queryTraffic,
	ifc.OpAllocQCounter:         (*device).allocCounterSet,
	ifc.OpDeallocQCounter:       (*device).deallocCounterSet,
	ifc.OpQueryQCounter:         (*device).queryCounterSet,

	ifc.OpAllocPD: number(kindPD), ifc.OpDeallocPD: unnumber(kindPD),
	ifc.OpAllocUAR: (*device).allocUAR, ifc.OpDeallocUAR: (*device).deallocUAR,
	ifc.OpCreateEQ: (*device).createEQ, ifc.OpDestroyEQ: (*device).destroyEQ,
	ifc.OpCreateCQ: (*device).createCQ, ifc.OpDestroyCQ: (*device).destroyCQ, ifc.OpModifyCQ: (*device).modifyCQ,
	ifc.OpCreateMkey: (*device).createMkey, ifc.OpDestroyMkey: (*device).destroyMkey,
	ifc.OpCreateRMP: (*device).createSRQ, ifc.OpDestroyRMP: (*device).destroySRQ,
	ifc.OpModifyRMP: (*device).armSRQ, ifc.OpQueryRMP: (*device).querySRQ,
	ifc.OpCreateQP: (*device).createQP, ifc.OpDestroyQP: (*device).destroyQP, ifc.OpQueryQP: (*device).queryQP,
	ifc.OpCreateDCT: (*device).createTarget, ifc.OpDestroyDCT: onTarget((*device).destroyTarget),
	ifc.OpDrainDCT: onTarget((*device).drainTarget), ifc.OpQueryDCT: onTarget((*device).queryTarget),
	ifc.OpCreateSQ: (*device).createEthernetSQ, ifc.OpDestroySQ: (*device).destroyQP,

	// The kernel makes these XRC objects for itself, and never uses them.
	ifc.OpAllocXRCD: number(kindOther), ifc.OpDeallocXRCD: unnumber(kindOther),
	ifc.OpCreateXRCSRQ: number(kindSRQ), ifc.OpDestroyXRCSRQ: (*device).destroySRQ,

	// The network interface never receives a frame, so its steering needs no state.
	ifc.OpAllocTransportDomain: number(kindOther), ifc.OpDeallocTransportDomain: unnumber(kindOther),
	ifc.OpCreateTIR: number(kindOther), ifc.OpDestroyTIR: unnumber(kindOther), ifc.OpModifyTIR: accept,
	ifc.OpCreateTIS: number(kindOther), ifc.OpDestroyTIS: unnumber(kindOther), ifc.OpModifyTIS: accept,
	ifc.OpCreateRQT: number(kindOther), ifc.OpDestroyRQT: unnumber(kindOther), ifc.OpModifyRQT: accept,
	ifc.OpCreateRQ: number(kindOther), ifc.OpDestroyRQ: unnumber(kindOther), ifc.OpModifyRQ: accept,
	ifc.OpCreateFlowTable: number(kindOther), ifc.OpDestroyFlowTable: accept, ifc.OpModifyFlowTable: accept,
	ifc.OpCreateFlowGroup: number(kindOther), ifc.OpDestroyFlowGroup: accept,
	ifc.OpSetFlowTableRoot: accept, ifc.OpSetFlowTableEntry: accept, ifc.OpDeleteFlowTableEntry: accept,
	ifc.OpModifySQ: accept, ifc.OpModifyVportState: accept,
}

func (d *device) execute(c *command) status {
	if t, ok := transitions[c.opcode()]; ok {
		return d.modifyQP(c, t)
	}
	if handle := handlers[c.opcode()]; handle != nil {
		return handle(d, c)
	}
	return statusBadOpcode
}

func accept(*device, *command) status { return statusOK }

func answer(values ifc.Values) handler {
	return func(_ *device, c *command) status {
		values.Fill(c.out)
		return statusOK
	}
}

func number(kind objectKind) handler {
	return func(d *device, c *command) status {
		_, result := d.allocate(kind, c)
		return result
	}
}

func unnumber(kind objectKind) handler {
	return func(d *device, c *command) status { return d.release(kind, c.object()) }
}

func (d *device) queryAdapter(c *command) status {
	const mellanoxOUI = 0x02c9
	ifc.QueryAdapterOutQueryAdapterStructIEEEVendorID.Set(c.out, mellanoxOUI)
	copy(ifc.QueryAdapterOutQueryAdapterStructVSDContdPSID.Bytes(c.out), "GO_MODEL")
	return statusOK
}

// queryPages asks for a few pages at boot and initialization, as firmware does. They go unused.
func (d *device) queryPages(c *command) status {
	const regularPages = 3
	if c.modifier() != regularPages {
		ifc.QueryPagesOutNumPages.Set(c.out, 4)
	}
	return statusOK
}

func (d *device) managePages(c *command) status {
	const give, take = 1, 2
	switch c.modifier() {
	case give:
		d.pages = append(d.pages, c.addresses(ifc.ManagePagesInPAs)...)
	case take:
		list := ifc.ManagePagesOutPAs.From(c.out)
		count := min(ifc.ManagePagesInInputNumEntries.Get(c.in), uint64(len(d.pages)), uint64(len(list)/8))
		ifc.ManagePagesOutOutputNumEntries.Set(c.out, count)
		for i, page := range d.pages[:count] {
			be.PutUint64(list[8*i:], page)
		}
		d.pages = d.pages[count:]
	}
	return statusOK
}

func (d *device) queryCap(c *command) status {
	copy(ifc.QueryHCACapOutCapability.From(c.out), d.caps[c.modifier()>>1])
	return statusOK
}

// setCap keeps the one setting that the driver reads back and acts on.
func (d *device) setCap(c *command) status {
	if c.modifier()>>1 == capAtomic {
		const order = ifc.AtomicCapsAtomicReq8BEndiannessMode
		order.Set(d.caps[capAtomic], order.Get(ifc.SetHCACapInCapability.From(c.in)))
	}
	return statusOK
}
