package check

import (
	"fmt"
	"io"

	"github.com/pureverbs/pureverbs/internal/progress"
)

// progressLines is the most lines that tell how far a series of rounds is.
const progressLines = 10

// A display shows how far a series of rounds is: as a bar on a terminal, and as lines under
// a launcher, which puts a pipe between the rank and the user's terminal.
type display struct {
	bar          *progress.Bar
	lines        io.Writer
	done, rounds int
}

// showProgress returns a display that shows nothing on any rank but the reporter.
func (m *member) showProgress(label string, rounds int) *display {
	terminal, lines := io.Discard, io.Discard
	if out := m.config.Progress; m.reports() && out != nil && rounds > 0 {
		terminal = out
		if m.config.Job.Launcher != "" && progress.Columns(out) == 0 {
			lines = out
		}
	}
	title := fmt.Sprintf("%s in %s", label, count(rounds, "round"))
	fmt.Fprintln(lines, title)
	return &display{bar: progress.Start(terminal, title, int64(rounds*finished)), lines: lines, rounds: rounds}
}

func (d *display) endRound() {
	d.done++
	if d.done < d.rounds && d.done*progressLines/d.rounds > (d.done-1)*progressLines/d.rounds {
		fmt.Fprintf(d.lines, "%d of %d rounds done\n", d.done, d.rounds)
	}
}

// sayWaiting tells a user who starts the ranks by hand why nothing happens yet.
func sayWaiting(config Config) {
	if config.Job.Size > 1 && progress.Columns(config.Progress) > 0 {
		fmt.Fprintf(config.Progress, "rank %d of %d: the check begins when all have started, and rank 0 prints the report\n", config.Job.Rank, config.Job.Size)
	}
}
