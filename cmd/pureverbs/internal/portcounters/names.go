package portcounters

import (
	"slices"
	"strings"
)

// The names, units and widths in this file are those of Linux 6.12, in drivers/infiniband:
// core/sysfs.c, hw/mlx5/counters.c, hw/efa/efa_verbs.c and sw/rxe/rxe_hw_counters.c.

// A source is a counter of traffic, and the bytes or packets that one step of it stands for.
type source struct {
	name string
	unit uint64
}

// Each list has InfiniBand's standard counter, which counts data in words of 4 bytes,
// then EFA's, and then that of Soft-RoCE or of the in-process device.
var (
	sentBytes       = []source{{"port_xmit_data", 4}, {"tx_bytes", 1}, {"sent_bytes", 1}}
	receivedBytes   = []source{{"port_rcv_data", 4}, {"rx_bytes", 1}, {"rcvd_bytes", 1}}
	sentPackets     = []source{{"port_xmit_packets", 1}, {"tx_pkts", 1}, {"sent_pkts", 1}}
	receivedPackets = []source{{"port_rcv_packets", 1}, {"rx_pkts", 1}, {"rcvd_pkts", 1}}
)

// standardWidths has the bits of InfiniBand's standard counters, which stop at their largest value.
// The four for traffic have 64 bits on all but old cards, and then only pass through that value.
var standardWidths = map[string]int{
	"symbol_error": 16, "link_error_recovery": 8, "link_downed": 8, "port_rcv_errors": 16,
	"port_rcv_remote_physical_errors": 16, "port_rcv_switch_relay_errors": 16, "port_xmit_discards": 16,
	"port_xmit_constraint_errors": 8, "port_rcv_constraint_errors": 8, "local_link_integrity_errors": 4,
	"excessive_buffer_overrun_errors": 4, "VL15_dropped": 16, "port_xmit_wait": 32,
	"port_xmit_data": 32, "port_rcv_data": 32, "port_xmit_packets": 32, "port_rcv_packets": 32,
}

// Severity says how much a counter of trouble matters.
type Severity string

const (
	// Error counts lost or damaged packets, failed requests, or faults of the link.
	Error Severity = "error"
	// Notice counts what a sound fabric also does: it slows senders down, and flushes the queues that are closed.
	Notice Severity = "notice"
)

type description struct {
	severity Severity
	meaning  string
}

var (
	gapSeen      = description{Error, "a packet arrived after a gap, so others were lost or reordered"}
	gapReported  = description{Error, "the peer reported lost packets"}
	ackTimeout   = description{Error, "no acknowledgement came in time"}
	retriesSpent = description{Error, "a request failed because the peer never answered"}
	rnrSpent     = description{Error, "a send failed because the peer never posted a receive"}
	noReceive    = description{Notice, "a message arrived before a receive was posted"}
	peerNotReady = description{Notice, "the peer had no receive posted"}
	flushed      = description{Notice, "a request was flushed, as when a connection closes"}
	failedOrShut = description{Notice, "a request failed or was flushed"}
	slowRestart  = description{Notice, "a sender restarted slowly after a pause or a loss"}
	ecnMarked    = description{Notice, "a switch marked a packet for congestion"}
	cnpSent      = description{Notice, "this port told a sender of congestion"}
	cnpReceived  = description{Notice, "a receiver told this port of congestion"}
)

var descriptions = map[string]description{
	// InfiniBand's standard counters.
	"symbol_error":                    {Error, "bit errors on the link; check the cable"},
	"link_error_recovery":             {Error, "the link was retrained after errors; check the cable"},
	"link_downed":                     {Error, "the link went down"},
	"local_link_integrity_errors":     {Error, "too many errors on the link; check the cable"},
	"port_rcv_errors":                 {Error, "a damaged packet arrived"},
	"port_rcv_remote_physical_errors": {Error, "a packet arrived that was damaged on an earlier link"},
	"port_rcv_switch_relay_errors":    {Error, "a packet could not be forwarded"},
	"port_xmit_discards":              {Error, "a packet was dropped because the port was down or congested"},
	"port_xmit_constraint_errors":     {Error, "a packet was not sent, as for a wrong partition key"},
	"port_rcv_constraint_errors":      {Error, "a packet was refused, as for a wrong partition key"},
	"excessive_buffer_overrun_errors": {Error, "the port's receive buffer overflowed repeatedly"},
	"VL15_dropped":                    {Notice, "a subnet management packet was dropped"},
	"port_xmit_wait":                  {Notice, "ticks in which the port had data but could not send"},

	// mlx5.
	"out_of_sequence":                gapSeen,
	"packet_seq_err":                 gapReported,
	"implied_nak_seq_err":            {Error, "the response to a read or an atomic was lost"},
	"duplicate_request":              {Error, "a request arrived twice, so its acknowledgement was lost or late"},
	"local_ack_timeout_err":          ackTimeout,
	"roce_adp_retrans":               {Error, "packets were sent again"},
	"roce_adp_retrans_to":            ackTimeout,
	"req_transport_retries_exceeded": retriesSpent,
	"req_rnr_retries_exceeded":       rnrSpent,
	"req_remote_access_errors":       {Error, "the peer refused a key, an address or an access right"},
	"req_remote_invalid_request":     {Error, "the peer found a request invalid"},
	"resp_remote_access_errors":      {Error, "a peer used a wrong key, address or access right"},
	"resp_local_length_error":        {Error, "a message was longer than its receive buffer"},
	"rx_icrc_encapsulated":           {Error, "a packet arrived with a wrong checksum"},
	"out_of_buffer":                  noReceive,
	"rnr_nak_retry_err":              peerNotReady,
	"req_cqe_error":                  failedOrShut,
	"resp_cqe_error":                 failedOrShut,
	"req_cqe_flush_error":            flushed,
	"resp_cqe_flush_error":           flushed,
	"roce_slow_restart":              slowRestart,
	"roce_slow_restart_cnps":         slowRestart,
	"roce_slow_restart_trans":        slowRestart,
	"np_ecn_marked_roce_packets":     ecnMarked,
	"cc_rx_ce_pkts":                  ecnMarked,
	"np_cnp_sent":                    cnpSent,
	"cc_tx_cnp_pkts":                 cnpSent,
	"rp_cnp_handled":                 cnpReceived,
	"cc_rx_cnp_pkts":                 cnpReceived,
	"rp_cnp_ignored":                 {Notice, "this port ignored a report of congestion; check that congestion control is on"},

	// Soft-RoCE, which also has duplicate_request and link_downed.
	"out_of_seq_request":     gapSeen,
	"rcvd_seq_err":           gapReported,
	"completer_retry_err":    {Error, "packets were sent again"},
	"retry_exceeded_err":     retriesSpent,
	"retry_rnr_exceeded_err": rnrSpent,
	"send_err":               {Error, "the network interface did not take a packet"},
	"send_rnr_err":           noReceive,
	"rcvd_rnr_err":           peerNotReady,

	// EFA.
	"rx_drops":          {Error, "a packet arrived and was dropped"},
	"rdma_read_wr_err":  {Error, "an RDMA read failed"},
	"rdma_write_wr_err": {Error, "an RDMA write failed"},
}

// describe judges a counter of another driver, or of a later kernel, by the words in its name.
func describe(name string) (about description, isTrouble bool) {
	if about, known := descriptions[name]; known {
		return about, true
	}
	words := strings.Split(strings.ToLower(name), "_")
	hasAny := func(some ...string) bool {
		return slices.ContainsFunc(words, func(word string) bool { return slices.Contains(some, word) })
	}
	const meaning = "see the driver's documentation"
	switch {
	case hasAny("rnr", "flush", "cnp", "ecn", "retrans"):
		return description{Notice, meaning}, true
	case hasAny("err", "errs", "error", "errors", "drop", "drops", "dropped", "discard", "discards", "timeout", "unresponsive"):
		return description{Error, meaning}, true
	}
	return description{}, false
}
