package ibsrp

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"sync"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// diskPath is a disk as one session has it.
type diskPath struct {
	session Session
	Disk
}

// standsInFor reports whether a flush through p reaches the cache of the disk behind other.
// Another controller may have a clone, so it counts only where ALUA says that there are several.
func (p diskPath) standsInFor(other diskPath) bool {
	sameController := p.session.IOCGUID == other.session.IOCGUID && p.session.IDExt == other.session.IDExt
	return p.WWID != "" && p.WWID == other.WWID && p.Number == other.Number && p.Size == other.Size &&
		p.Device != other.Device && (sameController || other.Standby)
}

// Flushes remembers the paths through which a logout has flushed, as they may be gone when another needs that.
type Flushes struct {
	begin sync.Once
	// written has the sectors that each device had carried before the first flush.
	written map[string]uint64

	mu   sync.Mutex
	done []diskPath
	gone []diskPath
}

// NoteGone says that the target has unmapped a disk. It has nothing left to lose, so a logout neither claims nor
// flushes it.
func (f *Flushes) NoteGone(s Session, disk Disk) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.gone = append(f.gone, diskPath{s, disk})
}

func (f *Flushes) withoutGone(s Session, disks []Disk) []Disk {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.DeleteFunc(disks, func(disk Disk) bool {
		return slices.ContainsFunc(f.gone, func(p diskPath) bool { return p.session.Is(s) && p.Device == disk.Device })
	})
}

func (f *Flushes) add(p diskPath) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.done = append(f.done, p)
}

// covers reports whether an earlier flush has made all the writes through p durable.
func (f *Flushes) covers(p diskPath, device blockdev.Device) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	before, known := f.written[p.Device]
	now, counted := device.Written()
	unchanged := known && counted && now == before
	return unchanged && slices.ContainsFunc(f.done, func(done diskPath) bool { return done.standsInFor(p) })
}

// flusher flushes devices, and returns the result for each.
type flusher func(ctx context.Context, devices []string) []error

func (d Driver) flushDevices(ctx context.Context, devices []string) []error {
	var paths []string
	for _, device := range devices {
		paths = append(paths, filepath.Join(d.Root, device))
	}
	return d.Flush(ctx, paths)
}

// diskFlusher makes the writes through some paths durable. pathOf returns the one that has a device.
func (d Driver) diskFlusher(flushes *Flushes, pathOf func(device string) diskPath) flusher {
	return func(ctx context.Context, devices []string) []error {
		flushes.begin.Do(func() {
			flushes.written = make(map[string]uint64)
			for _, path := range d.runningPaths() {
				flushes.written[path.Device], _ = d.Block(path.Device).Written()
			}
		})
		results := d.flushDevices(ctx, devices)
		var refused []int
		for i, err := range results {
			if err == nil {
				flushes.add(pathOf(devices[i]))
			} else if errors.Is(err, blockdev.ErrCache) {
				refused = append(refused, i)
			}
		}
		flushed := fanout.Map(parallelStandIns, refused, func(i int) bool {
			return d.flushElsewhere(ctx, pathOf(devices[i]), flushes)
		})
		for n, i := range refused {
			if flushed[n] {
				results[i] = nil
			}
		}
		return results
	}
}

// parallelStandIns is our choice: for how many disks at once another path is tried.
const parallelStandIns = 16

// flushElsewhere reports whether the writes through p are durable, although its port has refused to flush the disk's
// cache. One in ALUA standby does so, and another path may do the flush.
func (d Driver) flushElsewhere(ctx context.Context, p diskPath, flushes *Flushes) bool {
	device := d.Block(p.Device)
	if device.Unwritten() || flushes.covers(p, device) {
		return true
	}
	for _, other := range d.runningPaths() {
		if other.standsInFor(p) && d.flushDevices(ctx, []string{other.Device})[0] == nil {
			return true
		}
	}
	return flushes.covers(p, device) // the others may have been flushed and logged out meanwhile
}

func (d Driver) runningPaths() (paths []diskPath) {
	sessions, _ := d.Sessions() // one that cannot be read cannot help
	for _, s := range sessions {
		disks, _ := d.Disks(s)
		for _, disk := range disks {
			if s.State == Running {
				paths = append(paths, diskPath{s, disk})
			}
		}
	}
	return paths
}
