package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire"
	"github.com/srpinit/srpinit/session"
)

// logout ends a session. Unless forced, it flushes first, and refuses if that would lose data.
func (r *registry) logout(ctx context.Context, name string, force bool) error {
	if force {
		if rec := r.strandedSocket(name); rec != nil {
			return r.giveUp(ctx, rec)
		}
		if m := r.byName(name); m != nil {
			// This frees a request that has the session's lock and waits for a path. remove reports the result.
			_ = m.Close()
		}
	}
	m, unlock, err := r.lockSession(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	if !force {
		if err := m.flush(ctx, m.listDisks(), m.checkIdle); err != nil {
			return err
		}
	}
	defer r.drop(m)
	m.log.Info().Bool("forced", force).Msg("logging out")
	return m.remove()
}

// flush flushes disks, and fails unless their removal would then lose nothing. checkIdle must pass before and after.
func (m *managedSession) flush(ctx context.Context, disks []*disk, checkIdle func() error) error {
	if err := checkIdle(); err != nil {
		return err
	}
	flushed := make(chan error, 1)
	m.work.Go(func() { flushed <- m.syncDisks(ctx, disks) })
	select {
	case err := <-flushed:
		if err != nil {
			return err
		}
	case <-ctx.Done():
		err := fmt.Errorf("%w: %w", blockdev.ErrFlush, context.Cause(ctx))
		return errcode.Wrap(errcode.TimedOut, err, backend.AfterSlowFlush)
	}
	// The client keeps other programs off the block devices only for as long as ctx lasts.
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return checkIdle()
}

// checkIdle fails if the session has no path, or if a socket client has one of its exports open.
func (m *managedSession) checkIdle() error {
	if m.state() != session.Running {
		return blockdev.ErrBlocked
	}
	for _, d := range m.listDisks() {
		if d.export.inUse() {
			return errExportHeld(d)
		}
	}
	return nil
}

// errExportHeld names the processes that have an export open.
func errExportHeld(d *disk) error {
	var users string
	for _, pid := range d.nbdExport.Users() {
		name := sysfs.At("/proc", strconv.Itoa(pid)).Text("comm")
		users += fmt.Sprintf(", process %d (%s)", pid, wire.Printable(name))
	}
	return fmt.Errorf("export %s %w by a client%s", d.nbdExport.Names[0], blockdev.ErrHeld, users)
}

// syncDisks flushes the cache of each disk that needs it.
func (m *managedSession) syncDisks(ctx context.Context, disks []*disk) error {
	for _, d := range disks {
		if !m.needsSync(d) {
			continue
		}
		if state, _ := d.lun.State(); state != session.Running { // only other disks have a path
			return blockdev.ErrBlocked
		}
		err := d.lun.Sync()
		if err == nil || errors.Is(err, fs.ErrPermission) { // some targets flush no write-protected LUN
			continue
		}
		m.checkBriefly(ctx) // the LUN may have just gone
		if m.needsSync(d) {
			return fmt.Errorf("%w: %w", blockdev.ErrFlush, err)
		}
	}
	return nil
}

// needsSync reports whether a disk is still there, and may have writes in its cache. One that is write-protected,
// reserved by another host or out of order needs no flush unless this session may have written to it.
func (m *managedSession) needsSync(d *disk) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	fault, _ := d.faultLocked()
	written := d.inherited || slices.ContainsFunc(d.lun.IO(), func(io backend.IO) bool { return io.Writes > 0 })
	return !d.nbdExport.ReadOnly && !fault.Lost() && (written || d.nbdExport.Writable() && !fault.Barred())
}

// remove logs out, and removes the session's exports and its record. It goes on after a failure.
func (m *managedSession) remove() error {
	if err := m.close(); err != nil {
		m.log.Warn().Err(err).Msg("the target did not confirm the logout")
	}
	errs := fanout.Map(parallelExports, m.exports(), func(e export) error {
		defer e.wait()
		return e.remove()
	})
	errs = append(errs, m.removeRecord())
	return errors.Join(errs...)
}

func (m *managedSession) removeRecord() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	last := cmp.Or(m.saved, &m.record)
	m.disks, m.saved, m.removed = nil, nil, true
	return m.dir.Remove(last)
}
