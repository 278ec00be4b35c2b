package main

import (
	"fmt"
	"html"
	"strings"

	"github.com/pureverbs/pureverbs/tests/internal/counts"
)

const (
	rowHeight  = 16
	top        = 48
	labelWidth = 270
	unit       = 200 // the length of a ratio of 1
	longestBar = 1.2 // longer ones are cut off, and keep their number
	panelWidth = longestBar*unit + 45

	blue, orange = "#3a7ca5", "#d9822b"
)

// draw returns an SVG with a row for each load, and a panel each for alone and in batches.
func draw(loads []load) string {
	var svg strings.Builder
	height := top + len(loads)*rowHeight + 6
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%.0f" height="%d" font-family="sans-serif" font-size="12">
<rect width="100%%" height="100%%" fill="white"/>
<text x="8" y="18">Instructions as a ratio to libibverbs; lower is better. Dashed: libibverbs. Black: the goal. Orange: a goal that is missed.</text>
`, labelWidth+2*panelWidth, height)
	for i, title := range []string{"Alone", "In 16s"} {
		x := labelWidth + float64(i)*panelWidth
		fmt.Fprintf(&svg, `<text x="%.0f" y="%d" font-weight="bold">%s</text>`, x, top-8, title)
		fmt.Fprintf(&svg, `<path d="M%.0f %dV%d" stroke="#888" stroke-dasharray="3"/>`+"\n", x+unit, top-6, height)
	}
	for i, l := range loads {
		y := top + i*rowHeight
		fmt.Fprintf(&svg, `<text x="%d" y="%d" text-anchor="end">%s</text>`, labelWidth-6, y+10, html.EscapeString(l.name))
		fmt.Fprintln(&svg, bar(l.alone, labelWidth, y)+bar(l.batched, labelWidth+panelWidth, y))
	}
	return svg.String() + "</svg>\n"
}

func bar(r counts.Row, x float64, y int) string {
	colour, length := blue, min(r.Ratio(), longestBar)*unit
	if r.Ratio() > r.Goal {
		colour = orange
	}
	return fmt.Sprintf(`<rect x="%.0f" y="%d" width="%.0f" height="11" fill="%s"/>`, x, y, length, colour) +
		fmt.Sprintf(`<rect x="%.0f" y="%d" width="2" height="15"/>`, x+r.Goal*unit-1, y-2) +
		fmt.Sprintf(`<text x="%.0f" y="%d">%.2f</text>`, x+max(length, unit)+6, y+10, r.Ratio())
}
