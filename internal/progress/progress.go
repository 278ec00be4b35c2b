// Package progress draws a progress bar on a terminal, and nothing elsewhere.
package progress

import (
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode"
)

// redrawInterval also delays the first drawing, so a quick job shows no bar.
const redrawInterval = 200 * time.Millisecond

// A Bar shows how much of a job is done. Its methods are goroutine-safe.
type Bar struct {
	done   atomic.Int64
	finish func()
}

// Start returns a bar for total units of work, or a plain count if total is not
// positive. It draws only if w, usually standard error, is a terminal. Call
// Finish before writing anything else there.
func Start(w io.Writer, label string, total int64) *Bar {
	if columns := Columns(w); columns > 0 {
		return start(w, label, total, columns)
	}
	return &Bar{finish: func() {}}
}

// Columns returns the width of w if that is a terminal which can be redrawn, and otherwise 0.
func Columns(w io.Writer) int {
	if file, ok := w.(*os.File); ok && os.Getenv("TERM") != "dumb" {
		return terminalColumns(file)
	}
	return 0
}

func start(w io.Writer, label string, total int64, columns int) *Bar {
	stop, stopped := make(chan struct{}), make(chan struct{})
	bar := &Bar{finish: sync.OnceFunc(func() { close(stop); <-stopped })}
	go func() {
		defer close(stopped)
		ticker := time.NewTicker(redrawInterval)
		defer ticker.Stop()
		for began, width := time.Now(), 0; ; {
			select {
			case <-ticker.C:
				// Writing in the last column would wrap the line on some terminals.
				line := render(label, bar.done.Load(), total, time.Since(began), columns-1)
				width = max(width, len(line))
				fmt.Fprintf(w, "\r%-*s", width, string(line))
			case <-stop:
				if width > 0 {
					fmt.Fprintf(w, "\r%*s\r", width, "")
				}
				return
			}
		}
	}()
	return bar
}

// Add records n more units. It is one atomic addition, cheap enough for a hot loop.
func (b *Bar) Add(n int64) { b.done.Add(n) }

// Finish erases the bar. It may be called more than once.
func (b *Bar) Finish() { b.finish() }

// render returns a line of at most width characters.
func render(label string, done, total int64, elapsed time.Duration, width int) []rune {
	const cells = 24
	state := fmt.Sprintf(" %d in %v", done, elapsed.Round(time.Second))
	if total > 0 {
		share := min(max(float64(done)/float64(total), 0), 1)
		state = fmt.Sprintf(" [%-*s] %3d%%", cells, strings.Repeat("=", int(share*cells)), int(share*100))
		if elapsed >= time.Second && share >= 0.01 {
			state += fmt.Sprintf(" %v left", time.Duration(float64(elapsed)*(1-share)/share).Round(time.Second))
		}
	}
	line := []rune(label)
	for i, r := range line {
		if !unicode.IsPrint(r) {
			line[i] = '?'
		}
	}
	line = append(line[:min(len(line), max(width-len(state), 0))], []rune(state)...)
	return line[:min(len(line), width)]
}
