package perftest

import (
	"fmt"
	"strings"
)

// Scripts read perftest's table, so the headings and the widths here are the same.

// printf adds to the table, unless --output replaces that. It leaves an error for the next Flush to return.
func (s *session) printf(format string, args ...any) {
	if s.Figure == "" {
		fmt.Fprintf(s.table, format, args...)
	}
}

func (s *session) printRule() { s.printf("%s\n", strings.Repeat("-", 87)) }

func (s *session) title() string {
	words := []string{map[Verb]string{Send: "Send", Write: "RDMA_Write", Read: "RDMA_Read", Atomic: "Atomic " + s.report.Settings.AtomicType}[s.Test.Verb]}
	if s.Bidirectional {
		words = append(words, "Bidirectional")
	}
	if s.PostList > 1 {
		words = append(words, "Post List")
	}
	if s.Test.Latency {
		return strings.Join(append(words, "Latency Test"), " ")
	}
	return strings.Join(append(words, "BW Test"), " ")
}

func (s *session) printHead() {
	settings := &s.report.Settings
	line := func(shown bool, name string, value int, unit string) {
		if shown {
			s.printf(" %-16s: %d%s\n", name, value, unit)
		}
	}
	s.printRule()
	s.printf("%20s%s\n", "", s.title())
	if s.Events {
		s.printf(" Test with events.\n")
	}
	s.printf(" Dual-port       : OFF\t\tDevice         : %s\n", settings.Device)
	s.printf(" Number of qps   : %d\t\tTransport type : IB\n", s.QPs)
	s.printf(" Connection type : %v\t\tUsing SRQ      : OFF\n", settings.Connection)
	line(s.sends, "TX depth", s.TxDepth, "")
	line(s.PostList > 1, "Post List", s.PostList, "")
	line(s.receives, "RX depth", s.RxDepth, "")
	line(!s.Test.Latency, "CQ Moderation", s.CQMod, "")
	line(true, "Mtu", s.MTU, "[B]")
	s.printf(" Link type       : %s\n", strings.Replace(settings.LinkLayer, "InfiniBand", "IB", 1))
	if settings.GIDIndex != nil {
		line(true, "GID index", *settings.GIDIndex, "")
	}
	if settings.PKeyIndex != nil {
		line(*settings.PKeyIndex != 0, "PKey index", *settings.PKeyIndex, "")
	}
	line(!s.Test.Verb.fetches(), "Max inline data", s.Inline, "[B]")
	line(s.Test.Verb.fetches(), "Outstand reads", s.Reads, "")
	s.printf(" rdma_cm QPs\t : OFF\n Data ex. method : Ethernet\n")
	s.printRule()
	s.printAddresses("local", s.report.Local)
	s.printAddresses("remote", s.report.Remote)
	if s.sends || !s.Test.Latency {
		s.printRule()
		s.printHeadings()
	}
}

func (s *session) printAddresses(side string, addresses []Address) {
	for _, a := range addresses {
		s.printf(" %s address: LID %#04x QPN %#04x PSN %#04x", side, a.LID, a.QPN, a.PSN)
		if s.Test.Verb == Read {
			s.printf(" OUT %#02x", a.Reads)
		}
		if s.Test.Verb == Read || s.Test.Verb == Write {
			s.printf(" RKey %#06x VAddr %#014x", a.RKey, a.VAddr)
		}
		if a.GID.IsValid() {
			separator := "\n GID: "
			for _, b := range a.GID.As16() {
				s.printf("%s%02d", separator, b)
				separator = ":"
			}
		}
		s.printf("\n")
	}
}

func (s *session) printHeadings() {
	switch {
	case !s.Test.Latency:
		unit := map[bool]string{false: "MB/sec", true: "Gb/sec"}[s.Gbits]
		s.printf(" #bytes     #iterations    BW peak[%s]    BW average[%[1]s]   MsgRate[Mpps]\n", unit)
	case s.Duration > 0:
		s.printf(" #bytes        #iterations       t_avg[usec]    tps average\n")
	default:
		s.printf(" #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]   99%% percentile[usec]   99.9%% percentile[usec] \n")
	}
}

func (s *session) printResult(r Result) {
	if s.Figure != "" {
		fmt.Fprintf(s.table, "%f\n", s.Figure.of(r))
		return
	}
	if s.Histogram && len(s.report.Results) > 1 {
		s.printHeadings()
	}
	switch b, l := r.Bandwidth, r.Latency; {
	case b != nil && s.Gbits && b.Average < 0.1:
		s.printf(" %-7d    %d           %-7.6f            %-7.6f            %-7.6f\n", r.Bytes, r.Iterations, b.Peak, b.Average, b.MessageRate)
	case b != nil:
		s.printf(" %-7d    %-10d       %-7.2f            %-7.2f\t\t   %-7.6f\n", r.Bytes, r.Iterations, b.Peak, b.Average, b.MessageRate)
	case l.Distribution == nil:
		s.printf(" %-7d       %d            %-7.2f        %-7.2f\n", r.Bytes, r.Iterations, l.Average, l.PerSecond)
	default:
		s.printf(" %-7d %d          %-7.2f        %-7.2f      %-7.2f  \t       %-7.2f     \t%-7.2f\t\t%-7.2f \t\t%-7.2f\n",
			r.Bytes, r.Iterations, l.Min, l.Max, l.Typical, l.Average, l.Deviation, l.P99, l.P999)
	}
	if s.Histogram {
		s.printHistogram(r.Latency.Histogram)
	}
}

func (s *session) printHistogram(buckets []Bucket) {
	const barWidth = 36
	var total, most, sum uint64
	for _, b := range buckets {
		total, most = total+b.Count, max(most, b.Count)
	}
	s.printf("\n %12s %12s %10s %10s\n", "from[usec]", "to[usec]", "count", "up to here")
	for _, b := range buckets {
		sum += b.Count
		bar := strings.Repeat("#", int((b.Count*barWidth+most-1)/most))
		s.printf(" %12.3f %12.3f %10d %9.2f%%  %s\n", b.From, b.To, b.Count, 100*float64(sum)/float64(total), bar)
	}
	s.printf("\n")
}
