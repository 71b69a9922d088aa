package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/session"
)

// Our choices.
const (
	// settleTime covers a takeover with the default packet lifetime.
	settleTime = 5 * time.Second
	settlePoll = 10 * time.Millisecond
)

// settle waits a little for a paused session to get a path. It leaves the request half of its time.
func (m *managedSession) settle(ctx context.Context) {
	patience := settleTime
	if deadline, ok := ctx.Deadline(); ok {
		patience = min(patience, time.Until(deadline)/2)
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for m.state() == session.Paused && ctx.Err() == nil {
		ctxtime.Sleep(ctx, settlePoll)
	}
}

// rescan adds, grows and removes disks, and makes a deleted socket again. The errors that it returns may be nil.
//
// It removes a disk that fails all I/O if nobody uses that, and then adds whatever is behind the LUN now.
// unused is the block devices that the client has found free.
func (m *managedSession) rescan(ctx context.Context, unused []string) (failures []error) {
	m.settle(ctx)
	failures = append(failures, m.restoreExports(ctx))
	listed, err := m.check(ctx)
	if err != nil {
		return append(failures, err)
	}
	var kept []*disk
	for _, d := range m.listDisks() {
		now := m.describe(d)
		broken := now.Fault.Lost() || now.Fault == backend.FaultExport && now.Export == ""
		if broken && m.checkUnused(d, unused) == nil {
			failures = append(failures, m.removeDisk(d, now.Problem))
		} else if !now.Fault.Lost() {
			kept = append(kept, d)
		}
	}
	failures = append(failures, m.refreshDisks(ctx, kept)...)
	return append(failures, m.addMissing(ctx, listed, false)...)
}

// restoreExports makes the session's socket again, if it has one and that has been deleted.
func (m *managedSession) restoreExports(ctx context.Context) error {
	for _, e := range m.exports() {
		if err := e.restore(ctx); err != nil {
			return err
		}
	}
	return nil
}

// checkUnused fails if a disk has a socket client, or a block device that is not among unused.
func (m *managedSession) checkUnused(d *disk, unused []string) error {
	if d.export.inUse() {
		return errExportHeld(d)
	}
	if device := m.describe(d).Device; device != "" && !slices.Contains(unused, device) {
		return fmt.Errorf("%s %w", device, blockdev.ErrHeld)
	}
	return nil
}

// refreshDisks reads the disks' descriptions again, records them, and only then passes them on to the exports.
func (m *managedSession) refreshDisks(ctx context.Context, disks []*disk) (failures []error) {
	for _, d := range disks {
		if err := d.lun.Refresh(ctx); err != nil && !errors.Is(err, session.ErrChanged) {
			failures = append(failures, err)
		}
	}
	if len(disks) == 0 {
		return nil
	}
	if err := m.save(); err != nil {
		return append(failures, err)
	}
	for _, d := range disks {
		m.updateExport(d)
	}
	return failures
}

// updateExport gives an export its LUN's size and write protection.
func (m *managedSession) updateExport(d *disk) {
	info, e := d.lun.Info(), d.nbdExport
	log := m.log.With().Uint64("lun", info.Number).Str("wwid", info.WWID).Logger()
	if info.Size > e.Len() {
		log.Info().Int64("from", e.Len()).Int64("to", info.Size).Msg("the LUN has grown")
		e.Grow(info.Size)
	}
	switch {
	case info.ReadOnly == e.Protected():
	case info.ReadOnly:
		log.Warn().Msg("the LUN is now write-protected")
	default:
		log.Info().Msg("the LUN is no longer write-protected")
	}
	e.Protect(info.ReadOnly)
}

// missingLUNs returns those of the target's LUNs that are wanted, not retired, and have no disk.
func (m *managedSession) missingLUNs(listed []uint64) []uint64 {
	wanted := m.Nexus().LUNs
	return slices.DeleteFunc(without(listed, m.listRetired()), func(n uint64) bool {
		return len(wanted) > 0 && !slices.Contains(wanted, n) || m.diskAt(n) != nil
	})
}

// addMissing adds a disk for each of the missingLUNs. If unattended, it replaces no pruned disk by another.
func (m *managedSession) addMissing(ctx context.Context, listed []uint64, unattended bool) []error {
	missing := m.missingLUNs(listed)
	if len(missing) == 0 {
		return nil
	}
	luns, failures := m.Find(ctx, missing)
	if unattended {
		allowed, refusals := m.splitReplacements(luns)
		luns, failures = allowed, append(failures, refusals...)
	}
	if len(luns) == 0 {
		return failures
	}
	failures = append(failures, m.openDisks(ctx, luns)...)
	for _, l := range luns {
		if d := m.diskAt(l.Number); d != nil {
			added := m.describe(d)
			m.log.Info().Uint64("lun", added.Number).Str("wwid", added.WWID).
				Str("as", cmp.Or(added.Device, "export "+added.Export)).Msg("added a disk")
		}
	}
	return failures
}

// removeDisk removes a disk's export, and then the disk.
func (m *managedSession) removeDisk(d *disk, why string) error {
	m.log.Warn().Uint64("lun", d.number()).Str("wwid", d.lun.Info().WWID).Str("because", why).Msg("removing a disk")
	err := d.export.remove()
	d.export.wait()
	m.withLock(func() {
		m.former = slices.Compact(slices.Sorted(slices.Values(slices.Concat(m.former, []uint64{d.number()}))))
	})
	m.dropDisk(d)
	return err
}
