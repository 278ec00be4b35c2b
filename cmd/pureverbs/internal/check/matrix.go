package check

import (
	"fmt"
	"slices"
	"strconv"
)

const (
	// maxWide is the most rows of a matrix that has figures. A larger one has a character for each rail.
	maxWide = 10
	// maxNarrow is the most rows of any matrix.
	maxNarrow = 128
)

// A Matrix is a table of results. Its first row and its first column are headings.
type Matrix struct {
	Title string
	Rows  [][]string
}

// A cell is one direction of a rail.
type cell struct {
	rail *Rail
	gbps float64
}

// Matrices returns a matrix of the hosts for each name of a port, or one of the ports of a lone host.
func (r *Report) Matrices() (matrices []Matrix) {
	alone := !slices.ContainsFunc(r.Rails, func(rail Rail) bool { return rail.A.Rank != rail.B.Rank })
	// Rows and columns are hosts, or the ports of the lone one.
	split := func(e End) (title string, heading End) {
		if alone {
			return e.Host, End{Host: e.Port}
		}
		return e.Port, End{Rank: e.Rank, Host: e.Host}
	}
	var (
		titles    []string
		headings  []End
		positions = map[End]int{}
		cells     = map[string]map[[2]int]cell{}
	)
	place := func(heading End) int {
		if _, known := positions[heading]; !known {
			positions[heading], headings = len(headings), append(headings, heading)
		}
		return positions[heading]
	}
	for _, host := range r.Hosts {
		if !alone && host.State != StateDuplicate {
			place(r.end(host.Rank, ""))
		}
	}
	add := func(from, to End, c cell) {
		title, row := split(from)
		_, column := split(to)
		if cells[title] == nil {
			cells[title], titles = map[[2]int]cell{}, append(titles, title)
		}
		// A port can have two rails to one host, and then the worse one counts.
		at := [2]int{place(row), place(column)}
		if old, taken := cells[title][at]; !taken || len(old.rail.Failures) == 0 && (len(c.rail.Failures) > 0 || c.gbps < old.gbps) {
			cells[title][at] = c
		}
	}
	for i := range r.Rails {
		rail := &r.Rails[i]
		add(rail.A, rail.B, cell{rail, rail.GbpsAToB})
		add(rail.B, rail.A, cell{rail, rail.GbpsBToA})
	}
	for _, title := range titles {
		switch {
		case len(headings) <= maxWide:
			matrices = append(matrices, wideMatrix(title, headings, cells[title]))
		case len(headings) <= maxNarrow:
			matrices = append(matrices, narrowMatrix(title, headings, cells[title]))
		default:
			matrices = append(matrices, Matrix{Title: title + ": " + summarize(cells[title])})
		}
	}
	return matrices
}

func wideMatrix(title string, headings []End, cells map[[2]int]cell) Matrix {
	m := Matrix{Title: title + ": Gb/s from row to column (and latency in µs)", Rows: [][]string{{""}}}
	for i, heading := range headings {
		name := heading.Host
		if slices.ContainsFunc(headings, func(other End) bool { return other != heading && other.Host == name }) {
			name += fmt.Sprintf(" (rank %d)", heading.Rank)
		}
		m.Rows[0] = append(m.Rows[0], name)
		row := []string{name}
		for j := range headings {
			row = append(row, cells[[2]int{i, j}].text())
		}
		m.Rows = append(m.Rows, row)
	}
	return m
}

func (c cell) text() string {
	switch {
	case c.rail == nil:
		return "-"
	case len(c.rail.Failures) == 0:
		return fmt.Sprintf("%s (%s)", figure(c.gbps), figure(c.rail.Latency))
	case c.rail.Failures[0].Cause == causeSlow:
		return figure(c.gbps) + " FAIL: slow"
	}
	return fmt.Sprint("FAIL: ", c.rail.Failures[0].Cause)
}

func narrowMatrix(title string, headings []End, cells map[[2]int]cell) Matrix {
	m := Matrix{Title: title + ": " + summarize(cells) + "; . has passed, X has failed"}
	var ruler []byte
	for i, heading := range headings {
		ruler = strconv.AppendInt(ruler, int64(heading.Rank%10), 10)
		marks := slices.Repeat([]byte{' '}, len(headings))
		for j := range marks {
			if c, tested := cells[[2]int{i, j}]; tested && len(c.rail.Failures) > 0 {
				marks[j] = 'X'
			} else if tested {
				marks[j] = '.'
			}
		}
		m.Rows = append(m.Rows, []string{strconv.Itoa(heading.Rank), heading.Host, string(marks)})
	}
	m.Rows = slices.Insert(m.Rows, 0, []string{"RANK", "HOST", string(ruler)})
	return m
}

func summarize(cells map[[2]int]cell) string {
	var bandwidths, latencies []float64
	for _, c := range cells {
		if c.gbps > 0 {
			bandwidths, latencies = append(bandwidths, c.gbps), append(latencies, c.rail.Latency)
		}
	}
	if len(bandwidths) == 0 {
		return "nothing was measured"
	}
	return fmt.Sprintf("median %s Gb/s and %s µs, worst %s Gb/s and %s µs",
		figure(median(bandwidths)), figure(median(latencies)), figure(slices.Min(bandwidths)), figure(slices.Max(latencies)))
}

// Summary is the report's last line.
func (r *Report) Summary() string {
	var hosts, passed int
	var checked uint64
	for _, host := range r.Hosts {
		if host.State == StateTested {
			hosts++
		}
	}
	for i := range r.Rails {
		checked += r.Rails[i].CheckedBytes
		if len(r.Rails[i].Failures) == 0 {
			passed++
		}
	}
	verdict := "PASSED"
	if !r.OK {
		verdict = "FAILED"
	}
	return fmt.Sprintf("%s: %d of %s passed on %s, with %s and %s. Compared %s MB in %.0f s.", verdict, passed, count(len(r.Rails), "rail"), count(hosts, "host"),
		count(len(r.Failures), "failure"), count(len(r.Warnings), "warning"), figure(float64(checked)/1e6), r.Seconds)
}
