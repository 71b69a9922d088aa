package session

import (
	"fmt"
	"sync/atomic"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// cacheState is what a session knows about the write cache of one disk.
type cacheState struct {
	// written counts the writes that went to the target's cache, and synced those known to have left it.
	written, synced atomic.Uint64
	// lost is the report that the disk has lost a write that had succeeded.
	lost atomic.Pointer[scsi.Sense]
}

// note records sense data that reports the loss of a write: a deferred error, or a power-on with writes in the cache.
func (c *cacheState) note(sense scsi.Sense) {
	failed := sense.Deferred && sense.Key != scsi.RecoveredError
	dropped := sense.Code == scsi.PowerOn && c.written.Load() != c.synced.Load()
	if failed || dropped {
		c.lost.Store(new(sense))
	}
}

// err returns the loss of a write, or nil.
func (c *cacheState) err() error {
	lost := c.lost.Load()
	if lost == nil {
		return nil
	}
	return fmt.Errorf("the target has lost an earlier write: %v, %v", lost.Key, lost.Code)
}

// bindCache gives l the cache state of the disk with that WWID. A disk that is new behind the unit starts with
// a clean state. If the unit has had several disks, all its LUN values must check their identity again.
func (l *LUN) bindCache(wwid string) {
	l.s.mu.Lock()
	defer l.s.mu.Unlock()
	if l.caches[wwid] == nil {
		l.caches[wwid] = new(cacheState)
	}
	l.cache = l.caches[wwid]
	if len(l.caches) > 1 {
		l.attentions.Add(1)
	}
}
