package kernel

import (
	"slices"
	"sync"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/support/bytesize"
)

// change is something that has happened to a LUN, on some paths.
type change struct {
	message string
	disk    ibsrp.Disk
	paths   []string
}

// changeLog gathers what happens on each path, so that a LUN gets one line. It is safe for concurrent use.
type changeLog struct {
	mu      sync.Mutex
	changes []change
	// protection has the devices whose write protection has changed.
	protection []string
}

func (c *changeLog) add(s ibsrp.Session, d ibsrp.Disk, message string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.IndexFunc(c.changes, func(old change) bool {
		return old.message == message && old.disk.Number == d.Number && old.disk.WWID == d.WWID
	})
	if i < 0 {
		i = len(c.changes)
		c.changes = append(c.changes, change{message: message, disk: d})
	}
	c.changes[i].paths = append(c.changes[i].paths, s.Name)
}

func (c *changeLog) addProtection(s ibsrp.Session, d ibsrp.Disk) {
	message := "a disk is writable again"
	if d.ReadOnly {
		message = "a disk is now write-protected"
	}
	c.add(s, d, message)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.protection = append(c.protection, d.Device)
}

// write logs the changes, and reports whether there are any.
func (c *changeLog) write(log zerolog.Logger) bool { return c.writeAt(log, zerolog.InfoLevel) }

func (c *changeLog) writeAt(log zerolog.Logger, level zerolog.Level) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, change := range c.changes {
		slices.Sort(change.paths)
		log.WithLevel(level).Uint64("lun", change.disk.Number).Str("wwid", change.disk.WWID).
			Str("size", bytesize.Format(change.disk.Size)).Strs("paths", change.paths).Msg(change.message)
	}
	return len(c.changes) > 0
}
