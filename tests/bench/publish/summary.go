package main

import (
	"fmt"
	"html"
	"math"
	"slices"
	"strings"

	"github.com/pureverbs/pureverbs/tests/internal/counts"
)

// A spread is one line of the README's chart: the ratios of some rows to one peer.
type spread struct {
	label, peer string
	rows        counts.Record
}

// A section is the lines under one heading of that chart.
type section struct {
	heading string
	spreads []spread
}

func summarize(devices []device, families []family) []section {
	verbs, calls := section{heading: "The verbs: post and poll"}, section{heading: "Calls above the verbs, on ConnectX"}
	for _, d := range devices {
		verbs.spreads = append(verbs.spreads,
			spread{d.name + ", one at a time", d.peer, collect(d.loads, func(l load) counts.Row { return l.alone })},
			spread{d.name + ", in batches of 16", d.peer, collect(d.loads, func(l load) counts.Row { return l.batched })})
	}
	for _, f := range families {
		calls.spreads = append(calls.spreads, spread{strings.ReplaceAll(f.label, "`", ""), f.peer(), f.rows})
	}
	return []section{verbs, calls}
}

// The summary's axis is logarithmic, so that half and twice a peer's cost are equally far from it.
const (
	summaryWidth  = 800
	lineHeight    = 21
	peerColumn    = 235
	axisStart     = 330
	doublingWidth = 72
	leastRatio    = 0.35
	greatestRatio = 16
)

// position returns the x of a ratio. One beyond the axis is drawn at its end, and keeps its number.
func position(ratio float64) float64 {
	return axisStart + doublingWidth*math.Log2(min(max(ratio, leastRatio), greatestRatio)/leastRatio)
}

// drawSummary returns an SVG in which each spread is a bar from its least to its greatest ratio.
func drawSummary(sections []section) string {
	const axisTop = 52
	var lines strings.Builder
	y := axisTop
	for _, s := range sections {
		y += lineHeight
		fmt.Fprintf(&lines, `<text x="10" y="%d" font-weight="bold">%s</text>`+"\n", y, html.EscapeString(s.heading))
		for _, line := range s.spreads {
			y += lineHeight
			fmt.Fprintln(&lines, line.draw(y))
		}
		y += lineHeight / 3
	}

	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13">
<rect width="%[1]d" height="%[2]d" fill="white"/>
<text x="10" y="22" font-size="15" font-weight="bold">Instructions of pureverbs, divided by those of a C library (lower is better)</text>
<text x="%d" y="%d" fill="#555">Compared with</text>
`, summaryWidth, y+8, peerColumn, axisTop-4)
	for ratio := 0.5; ratio <= greatestRatio; ratio *= 2 {
		colour := "#e4e4e4"
		if ratio == 1 {
			colour = "black"
		}
		x := position(ratio)
		fmt.Fprintf(&svg, `<path d="M%.0f %dV%d" stroke="%s"/>`, x, axisTop+2, y, colour)
		fmt.Fprintf(&svg, `<text x="%.0f" y="%d" text-anchor="middle" fill="#555">%g×</text>`+"\n", x, axisTop-4, ratio)
	}
	return svg.String() + lines.String() + "</svg>\n"
}

// draw colours the parts of the bar on the two sides of 1 differently.
func (s spread) draw(y int) string {
	const shortest = 3
	ratios := collect(s.rows, counts.Row.Ratio)
	from, even := position(slices.Min(ratios)), position(1)
	to := max(position(slices.Max(ratios)), from+shortest)
	svg := fmt.Sprintf(`<text x="22" y="%d">%s</text><text x="%d" y="%[1]d" fill="#555">%[4]s</text>`, y, html.EscapeString(s.label), peerColumn, html.EscapeString(s.peer))
	part := func(from, to float64, colour string) {
		if to > from {
			svg += fmt.Sprintf(`<rect x="%.1f" y="%d" width="%.1f" height="12" fill="%s"/>`, from, y-11, to-from, colour)
		}
	}
	part(from, min(to, even), blue)
	part(max(from, even), to, orange)
	return svg + fmt.Sprintf(`<text x="%.0f" y="%d">%s</text>`, max(to, even)+6, y, span(ratios))
}
