package daemon

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/session"
)

// Our choices.
const (
	// settleTime covers a takeover with the default packet lifetime.
	settleTime = 5 * time.Second
	settlePoll = 10 * time.Millisecond
)

// settle waits a little for a paused session to get a path.
func (m *managedSession) settle(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, settleTime)
	defer cancel()
	for m.state() == session.Paused && ctx.Err() == nil {
		ctxtime.Sleep(ctx, settlePoll)
	}
}

// rescan adds, grows and removes disks. The errors that it returns may be nil.
//
// It removes a disk that fails all I/O if nobody uses that, and then adds whatever is behind the LUN now.
// unused is the block devices that the client has found free.
func (m *managedSession) rescan(ctx context.Context, unused []string) (failures []error) {
	m.settle(ctx)
	if m.state() != session.Running {
		return []error{backend.ErrNoPath}
	}
	luns, err := m.Scan(ctx)
	complete := err == nil || errcode.Of(err) == errcode.NotFound
	if !complete {
		failures = append(failures, err)
	}
	for _, d := range m.listDisks() {
		listed := slices.ContainsFunc(luns, d.sameLUN)
		if listed {
			if err := d.lun.Refresh(ctx); err != nil && !errors.Is(err, session.ErrChanged) {
				failures = append(failures, err)
			}
		}
		var now backend.Disk
		m.withLock(func() {
			d.unlisted = !listed && complete
			now = d.describeLocked()
		})
		readable := now.Problem == "" || now.Unfenced()
		inUse := d.export.inUse() || now.Device != "" && !slices.Contains(unused, now.Device)
		if readable || inUse {
			luns = slices.DeleteFunc(luns, d.sameLUN)
			continue
		}
		m.log.Warn().Uint64("lun", now.Number).Str("because", now.Problem).Msg("removing a disk")
		failures = append(failures, m.removeDisk(d))
	}
	failures = append(failures, m.addDisks(ctx, luns)...)
	for _, d := range m.listDisks() { // now that the record has the new sizes
		d.nbdExport.Grow(d.lun.Info().Size)
	}
	return failures
}

// removeDisk removes a disk's export, and then the disk.
func (m *managedSession) removeDisk(d *disk) error {
	err := d.export.remove()
	d.export.wait()
	m.dropDisk(d)
	return err
}
