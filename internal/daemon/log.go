package daemon

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"slices"
	"sync"

	"github.com/rs/zerolog/diode"
)

// Our choices.
const (
	// maxLog is the size of the log of a daemon that a client has started. That file is in memory.
	maxLog = 1 << 20
	// maxBacklog is how many messages may wait for a slow log.
	maxBacklog = 1024
	// maxEvents is how many messages of one request reach its client.
	maxEvents = 1000
)

// Unblocked returns a writer that drops messages rather than wait for w,
// which may be on a disk that the daemon serves.
func Unblocked(w io.Writer) io.WriteCloser {
	return diode.NewWriter(struct{ io.Writer }{w}, maxBacklog, 0, nil)
}

// Capped returns a writer that empties a log file, which must be open for appending, when that is full.
func Capped(f *os.File) io.Writer { return capped{f} }

type capped struct{ *os.File }

func (c capped) Write(b []byte) (int, error) {
	info, err := c.Stat()
	if err == nil && info.Size() > maxLog {
		_ = c.Truncate(0) // this fails for a pipe or a terminal, which needs no cap
	}
	return c.File.Write(b)
}

// transcript keeps a request's events for its client.
type transcript struct {
	mu     sync.Mutex
	events []json.RawMessage
}

func (t *transcript) Write(b []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.events) < maxEvents {
		t.events = append(t.events, bytes.Clone(b))
	}
	return len(b), nil
}

func (t *transcript) take() []json.RawMessage {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.events)
}
