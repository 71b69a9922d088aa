package connection

import (
	"errors"
	"fmt"
)

// CloseVia is like Close, but sends its request along another connection's path. It is for a path that
// has failed. Linux honours the request on any of its ports. A peer confirms it even for a connection
// that it does not know, so success proves that c is closed only if one manager serves both ports.
// Both connections must come from a [Manager].
func (c *Conn) CloseVia(other *Conn) error {
	_ = c.Close() // the caller knows how that went
	own, managed := c.link.(*managedLink)
	way, otherManaged := other.link.(*managedLink)
	if !managed || !otherManaged {
		return fmt.Errorf("disconnect along another path: %w", errors.ErrUnsupported)
	}
	return own.disconnectVia(way)
}

func (c *managedLink) disconnectVia(other *managedLink) error {
	m := other.m
	detour := &managedLink{
		m: m, qp: c.qp, peer: other.peer, ids: c.ids, remoteQPN: c.remoteQPN, inbox: make(chan message, 8),
		ended: make(chan struct{}),
	}
	m.mu.Lock()
	if m.closed || m.conns[c.ids.Local] != nil {
		m.mu.Unlock()
		return errors.New("disconnect: the other path is closed, or uses the same ID")
	}
	m.conns[c.ids.Local] = detour
	m.running.Add(1)
	m.mu.Unlock()
	defer m.release(detour)
	return detour.disconnect()
}
