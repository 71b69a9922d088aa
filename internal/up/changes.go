package up

import (
	"io"
	"sync"

	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

// changes passes on the events that it has not seen since its last reset.
type changes struct {
	out io.Writer

	mu   sync.Mutex
	seen map[string]bool
}

// maxSeen is our choice: a fabric's worth of messages.
const maxSeen = 4096

var timeField = lazyregexp.New(`"time":"[^"]*"`)

func (c *changes) Write(event []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	key := string(timeField.ReplaceAll(event, nil))
	if c.seen[key] {
		return len(event), nil
	}
	if c.seen == nil || len(c.seen) == maxSeen {
		c.seen = make(map[string]bool)
	}
	c.seen[key] = true
	return c.out.Write(event)
}

func (c *changes) reset() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.seen = nil
}
