package ibsrp

import (
	"context"
	"errors"
	"path/filepath"
	"sync"

	"github.com/srpinit/srpinit/internal/blockdev"
)

// Flushes remembers the disks whose caches a logout has flushed, as the path that did it may be gone by now.
type Flushes struct {
	mu   sync.Mutex
	done map[diskID]bool
}

// diskID is what the paths to one disk have in common.
type diskID struct {
	wwid   string
	number uint64
	size   int64
}

func (d Disk) id() diskID { return diskID{d.WWID, d.Number, d.Size} }

func (f *Flushes) add(disk Disk) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.done == nil {
		f.done = make(map[diskID]bool)
	}
	f.done[disk.id()] = disk.WWID != ""
}

func (f *Flushes) has(disk Disk) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.done[disk.id()]
}

func (d Driver) flushDevice(ctx context.Context, device string) error {
	return d.Flush(ctx, filepath.Join(d.Root, device))
}

// flushDisk makes the writes through one path durable. A port in ALUA standby refuses to flush
// the disk's cache, so any other path may do that.
func (d Driver) flushDisk(ctx context.Context, disk Disk, flushes *Flushes) error {
	err := d.flushDevice(ctx, disk.Device)
	if err == nil {
		flushes.add(disk)
	}
	if !errors.Is(err, blockdev.ErrCache) {
		return err
	}
	if d.Block(disk.Device).Unwritten() {
		return nil
	}
	for _, other := range d.otherPaths(disk) {
		if !flushes.has(disk) && d.flushDevice(ctx, other.Device) == nil {
			flushes.add(disk)
		}
	}
	if flushes.has(disk) {
		return nil
	}
	return err
}

// otherPaths returns the same disk in the other running sessions.
func (d Driver) otherPaths(disk Disk) (paths []Disk) {
	sessions, _ := d.Sessions() // one that cannot be read cannot help
	for _, s := range sessions {
		disks, _ := d.Disks(s)
		for _, other := range disks {
			if s.State == Running && disk.WWID != "" && other.id() == disk.id() && other.Device != disk.Device {
				paths = append(paths, other)
			}
		}
	}
	return paths
}
