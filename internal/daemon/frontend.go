package daemon

import (
	"context"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/frontend/nbd/device"
)

// frontend presents disks to the machine.
type frontend interface {
	// export makes a new export, or with takeOver serves the one that a predecessor has left.
	// If that was a device and has been removed, the error is errGone.
	export(ctx context.Context, m *managedSession, d *disk, takeOver bool) (export, error)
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
