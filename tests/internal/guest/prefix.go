package guest

import (
	"bytes"
	"fmt"
	"io"
	"sync"
)

// A linePrefixer writes whole lines, each behind a prefix, to a writer that it shares with others.
type linePrefixer struct {
	to      io.Writer
	mu      *sync.Mutex // guards to
	prefix  string
	partial []byte
}

func (p *linePrefixer) Write(data []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for line := range bytes.Lines(data) {
		p.partial = append(p.partial, line...)
		if line[len(line)-1] != '\n' {
			break
		}
		_, err := fmt.Fprintf(p.to, "%s%s", p.prefix, p.partial)
		if err != nil {
			return 0, err
		}
		p.partial = p.partial[:0]
	}
	return len(data), nil
}

// flush ends an unfinished line.
func (p *linePrefixer) flush() {
	if len(p.partial) > 0 {
		_, _ = p.Write([]byte("\n")) // nobody is left to tell
	}
}
