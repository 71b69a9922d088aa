package nbd

import (
	"net/url"
	"slices"
	"strings"
	"sync"
)

// Catalog is the exports of a server, which may change while it runs. Its zero value is empty.
type Catalog struct {
	mu      sync.Mutex
	exports []*Export
}

// Add offers e, whose names must be its own.
func (c *Catalog) Add(e *Export) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.exports = append(c.exports, e)
}

// Remove withdraws e for good, and returns how many exports are left. It closes the connections
// of e's clients at once, so their requests in flight get no reply, and can be repeated elsewhere.
func (c *Catalog) Remove(e *Export) int {
	e.clients.close()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.exports = slices.DeleteFunc(c.exports, func(other *Export) bool { return other == e })
	return len(c.exports)
}

func (c *Catalog) list() []*Export {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.exports)
}

// URI returns the address of an export, as NBD clients take it.
func URI(export, socket string) string {
	escaped := strings.NewReplacer("+", "%20", "%2F", "/").Replace(url.QueryEscape(socket))
	return "nbd+unix:///" + export + "?socket=" + escaped
}
