package main

import (
	"cmp"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// These lists hold the rest of perftest's flags, up to its version 6.29. An entry is a
// name, then a slash and a letter if it has one, and then = if it takes a value.
const (
	// inertFlags change nothing that is measured here. perftest's eight tests take most of them and
	// read them only with raw Ethernet, multicast or -R. The others choose among ways to call
	// libibverbs, or ask for what bench does anyway.
	inertFlags = `
	MGID/M= client/P cqe_poll= dest_ip/J= dest_mac/E= dest_port/K= disable_dynamic_polling disable_numa ethertype/Y=
	flows_burst= ipv6-addr local_ip= local_mac= local_port= no_lock promiscuous raw_ipv6 raw_mcast remote_ip= remote_mac=
	remote_port= reply_every= retry_count= server/Z sniffer source_ip/j= source_mac/B= source_port/k= tcp use_old_post_send
	vlan_en vlan_pcp=`

	// missingFlags ask for something that bench does not do.
	missingFlags = `
	aes_block_size= aes_xts bind_source_ip= burst_size= com_rdma_cm comm_rdma_cm/z congest_type= connectionless cpu_id=
	cpu_util credentials_path= cuda_mem_type= data_enc_key_app_path= data_enc_keys_number= data_validation
	data_validation_debug disable_pcie_relaxed dlid= dont_xchg_versions dualport/O encrypt_on_tx flow_label= flows=
	force-link= gpu_touch= hop_limit/L= inline_recv= ipv6 kek_path= latency_gap= limit_bw/w= limit_msgrate/y=
	log_active_dci_streams= log_dci_streams= mac_fwd/v mcg/g mmap= mmap-offset= mr_per_qp no_enhanced_reorder numa_node= odp
	opencl_platform_id= out_json out_json_file= payload_file_path= perform_warm_up ph= pin_cores= rate_limit=
	rate_limit_type= rate_units= rdma_cm/R recv_post_list= report-both report-counters/W= report-cycles/C report-per-port
	report-unsorted/U reversed run_infinitely send_with_imm sig_before sig_offload tos/T= tph_mem= typical_pkt_size=
	unsolicited_write use-null-mr use-srq use_cuda= use_cuda_bus_id= use_cuda_dmabuf use_cuda_pcie_mapping use_data_direct
	use_hl= use_hugepages use_ib_dm_dmabuf= use_mlu= use_mlu_dmabuf use_musa= use_musa_bus_id= use_musa_dmabuf
	use_musa_pcie_mapping use_neuron= use_neuron_dmabuf use_ooo use_opencl= use_rocm= use_rocm_dmabuf use_rss/G vector/X=
	version/V wait_destroy= write_with_imm`
)

var missingFlagAdvice = map[string]string{
	"rdma_cm":        "leave it out at both ends, and they meet over TCP",
	"comm_rdma_cm":   "leave it out at both ends, and they meet over TCP",
	"out_json":       "use --json",
	"out_json_file":  "use --json, and redirect the output",
	"run_infinitely": "use -D",
	"tos":            "use --tclass",
	"ipv6":           "choose an IPv6 GID with -x",
	"version":        "use `pureverbs version`",
}

// addForeignFlags makes perftest's other flags known, so that one which is missing here is
// told from a typing error, and a prefix means what it means to perftest.
func addForeignFlags(cmd *cobra.Command) {
	add := func(entry, usage string) {
		entry, takesValue := strings.CutSuffix(entry, "=")
		name, short, _ := strings.Cut(entry, "/")
		if takesValue {
			cmd.Flags().StringP(name, short, "", usage)
		} else {
			cmd.Flags().BoolFuncP(name, short, usage, func(string) error { return nil })
		}
		cmd.Flags().Lookup(name).Hidden = true
	}
	for entry := range strings.FieldsSeq(inertFlags) {
		add(entry, "no effect")
	}
	for entry := range strings.FieldsSeq(missingFlags) {
		add(entry, "")
	}
}

// isMissing reports whether flag is one of missingFlags, which alone have no usage.
func isMissing(flag *pflag.Flag) bool { return flag.Usage == "" }

// refuseMissingFlags names a flag of missingFlags that perftest would act on in this test.
func (b *benchmark) refuseMissingFlags(cmd *cobra.Command) (refusal error) {
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		if refusal != nil || !isMissing(flag) || b.isMoot(flag) {
			return
		}
		text := "perftest's --" + flag.Name
		if flag.Shorthand != "" {
			text += " (-" + flag.Shorthand + ")"
		}
		refusal = usageErrorf("%s is not supported; %s", text, cmp.Or(missingFlagAdvice[flag.Name], "leave it out"))
	})
	return refusal
}

// isMoot reports whether perftest takes a flag in this test without acting on it, or finds its default there.
func (b *benchmark) isMoot(flag *pflag.Flag) bool {
	o, value := &b.options, flag.Value.String()
	switch flag.Name {
	case "cpu_util":
		return o.Duration == 0
	case "report-both":
		return !o.Bidirectional
	case "limit_bw", "limit_msgrate", "perform_warm_up":
		return o.Test.Latency
	case "recv_post_list", "flows":
		return value == "1"
	case "latency_gap", "wait_destroy", "burst_size":
		return value == "0"
	case "hop_limit":
		return value == "64"
	}
	return false
}
