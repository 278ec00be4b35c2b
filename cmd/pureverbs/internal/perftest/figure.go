package perftest

import (
	"fmt"
	"strings"
)

// A Figure is the one number of each result that --output prints.
type Figure string

// The values of --output.
const (
	BandwidthFigure   Figure = "bandwidth"
	MessageRateFigure Figure = "message_rate"
	LatencyFigure     Figure = "latency"
)

// ParseFigure reads the value of --output, in any case.
func ParseFigure(text string) (Figure, error) {
	figure := Figure(strings.ToLower(strings.TrimSpace(text)))
	if figure != BandwidthFigure && figure != MessageRateFigure && figure != LatencyFigure {
		return "", fmt.Errorf("want %s, %s or %s", BandwidthFigure, MessageRateFigure, LatencyFigure)
	}
	return figure, nil
}

func (f Figure) of(r Result) float64 {
	switch f {
	case BandwidthFigure:
		return r.Bandwidth.Average
	case MessageRateFigure:
		return r.Bandwidth.MessageRate
	}
	return r.Latency.Average
}
