package pci

import (
	"fmt"
	"log"
	"strings"
)

// MaxReports bounds what a driver that misbehaves in a loop can pile up.
const MaxReports = 50

// A Log collects a model's reports of misuse. The model's lock guards it.
type Log struct {
	// Trace, if set, also receives each report, and what Tracef is given.
	Trace *log.Logger

	reports   []string
	unwritten int // reports beyond MaxReports
}

// Tracef writes to Trace.
func (l *Log) Tracef(format string, args ...any) {
	if l.Trace != nil {
		l.Trace.Printf(format, args...)
	}
}

// Misusef reports that software has broken a rule of the device.
func (l *Log) Misusef(format string, args ...any) {
	l.Tracef("misuse: "+format, args...)
	if len(l.reports) == MaxReports {
		l.unwritten++
		return
	}
	l.reports = append(l.reports, fmt.Sprintf(format, args...))
}

// TakeMisuse returns the reports, and forgets them.
func (l *Log) TakeMisuse() []string {
	reports := l.reports
	if l.unwritten > 0 {
		reports = append(reports, fmt.Sprintf("and %d more", l.unwritten))
	}
	l.reports, l.unwritten = nil, 0
	return reports
}

func (l *Log) verdict(model string) error {
	if reports := l.TakeMisuse(); len(reports) > 0 {
		return fmt.Errorf("the %s model was misused:\n\t%s", model, strings.Join(reports, "\n\t"))
	}
	return nil
}
