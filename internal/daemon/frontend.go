package daemon

import (
	"context"
	"sync"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/frontend/nbd/device"
)

// frontend presents disks to the machine.
type frontend interface {
	// export begins to present a disk. It is called for one disk after another, and so are the results, but the
	// calls of the two overlap. So disks get their names in order, and the slow part can run for many at once.
	export(ctx context.Context, m *managedSession, d *disk, how presentation) pendingExport
}

// pendingExport finishes an export, and must be called.
// It fails with errGone if it is to take over a device that has been removed.
type pendingExport func() (export, error)

// presentation is what the exports of the disks that are added together share.
type presentation struct {
	// takeOver serves the exports that a predecessor has left, where otherwise they are new.
	takeOver bool
	// records reads those of all sessions, once.
	records func() ([]*api.Record, error)
	// survey is for the one look at the links in /dev.
	survey *sync.Once
}

func (m *managedSession) newPresentation(takeOver bool) presentation {
	return presentation{takeOver: takeOver, records: sync.OnceValues(m.dir.Records), survey: new(sync.Once)}
}

var errGone = device.ErrGone

// export is one disk as its frontend presents it: a block device, or a name on an NBD socket.
type export interface {
	// describe fills in how to reach it, and fails if nobody can.
	describe(*backend.Disk) error
	// restore makes it reachable again, if that needs no new export.
	restore(ctx context.Context) error
	// inUse reports whether it has users that only the daemon can see.
	inUse() bool
	// handOff stops answering requests, without failing any, and leaves a device for a successor.
	// It does not wait for I/O in flight, which the session may be holding back.
	handOff()
	// remove ends the export for good. It does not wait for I/O in flight either.
	remove() error
	// wait returns after handOff or remove, when the export's goroutines have ended.
	wait()
}
