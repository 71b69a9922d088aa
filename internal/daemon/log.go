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

// maxLog is our choice: the log of a service that login has started is in memory.
const maxLog = 1 << 20

// Unblocked returns a writer that drops messages rather than wait for w, which may be on a disk that we serve.
func Unblocked(w io.Writer) io.WriteCloser {
	return diode.NewWriter(struct{ io.Writer }{w}, 1024, 0, nil)
}

// Capped returns a writer that empties a log file, which must be open for appending, when that is full.
func Capped(f *os.File) io.Writer { return capped{f} }

type capped struct{ *os.File }

func (c capped) Write(b []byte) (int, error) {
	if info, err := c.Stat(); err == nil && info.Size() > maxLog {
		_ = c.Truncate(0) // it fails for what is no file, and needs no cap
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
	if len(t.events) < 1000 {
		t.events = append(t.events, bytes.Clone(b))
	}
	return len(b), nil
}

func (t *transcript) take() []json.RawMessage {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.events)
}
