package disk

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// dirt counts the writes that went to a target's cache by one way.
type dirt struct {
	written atomic.Uint64
	// The cache's lock guards the rest. synced is how many are known to have left the cache.
	synced uint64
	// suspect is how many had been written when another port reported a power-on. Only their own link
	// can show that their controller has kept running. So they are lost if it ends before a flush.
	suspect uint64
}

func (w *dirt) dirty() bool { return w.written.Load() != w.synced }

// cache is what a disk knows about the target's write cache. Each path has the dirt of its current link.
type cache struct {
	// lost is the report that the disk has lost a write that had succeeded.
	lost atomic.Pointer[scsi.Sense]

	mu sync.Mutex
	// stray is the dirt of links that have ended.
	stray dirt
}

func (c *cache) addStray() { c.stray.written.Add(1) }

// orphan makes a path's dirt stray. ended says that its link has.
func (c *cache) orphan(w *dirt, ended bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if ended && w.synced < w.suspect {
		c.lost.Store(&scsi.Sense{Key: scsi.UnitAttention, Code: scsi.PowerOn})
	}
	if written := w.written.Load(); written != w.synced {
		w.synced = written
		c.addStray()
	}
}

// mark is the writes of one way up to some moment.
type mark struct {
	*dirt
	written uint64
}

// mark returns the writes so far, and whether any of them needs a flush.
func (c *cache) mark(w *dirt) (m mark, dirty bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	m = mark{w, w.written.Load()}
	return m, m.written != w.synced
}

// flushed records that a flush has covered the marks.
func (c *cache) flushed(marks ...mark) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range marks {
		m.synced = max(m.synced, m.written)
	}
}

// err returns the loss of a write, or nil.
func (c *cache) err() error {
	lost := c.lost.Load()
	if lost == nil {
		return nil
	}
	return fmt.Errorf("the target has lost an earlier write: %v, %v", lost.Key, lost.Code)
}

// noteCacheSense records sense data that reports the loss of a write:
// a deferred error, or a power-on with writes in the cache.
func (d *Disk) noteCacheSense(from *Path, sense scsi.Sense) {
	c := &d.cache
	if sense.Deferred && sense.Key != scsi.RecoveredError {
		c.lost.Store(new(sense))
	}
	if sense.Code != scsi.PowerOn {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if from.dirt.dirty() || c.stray.dirty() {
		c.lost.Store(new(sense))
	}
	for _, p := range *d.paths.Load() {
		p.dirt.suspect = p.dirt.written.Load()
	}
}

// dirty reports whether any write may still be in the cache.
func (d *Disk) dirty() bool {
	d.cache.mu.Lock()
	defer d.cache.mu.Unlock()
	dirty := d.cache.stray.dirty()
	for _, p := range *d.paths.Load() {
		dirty = dirty || p.dirt.dirty()
	}
	return dirty
}

// inheritCache takes over what is known from an earlier opening of the same disk.
func (d *Disk) inheritCache(earlier *Disk) {
	if lost := earlier.cache.lost.Load(); lost != nil {
		d.cache.lost.Store(lost)
	}
	if earlier.dirty() {
		d.cache.addStray()
	}
}
