package daemon

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/rs/zerolog"
	"golang.org/x/sync/semaphore"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
	"github.com/srpinit/srpinit/internal/frontend/socket"
	"github.com/srpinit/srpinit/internal/support/bufpool"
	"github.com/srpinit/srpinit/session"
)

// managedSession is a session that the daemon runs, with its disks and its record.
type managedSession struct {
	*user.Session
	dir      rundir.Dir
	recall   func(context.Context, *managedSession, ...string)
	cfg      config.Config
	frontend frontend
	pool     *bufpool.Bounded // shared by its block devices
	log      zerolog.Logger
	work     sync.WaitGroup // flushes and checks, which end with the session
	record   api.Record     // the part that never changes, so without its paths and all that is about LUNs

	checking *semaphore.Weighted // held during a check

	following      sync.Mutex // held during a round of follow
	followFailures []string   // of the last round

	mu        sync.Mutex
	disks     []*disk           // in the order of their LUNs
	saved     *api.Record       // what the record's file holds; nil before the first save
	requested *backend.Nexus    // the paths and LUNs of a login that is adding disks, or nil
	removed   bool              // it has been logged out, and must never write its record again
	retired   []uint64          // sorted; it is replaced, never changed
	pruned    map[uint64]string // as in the record
	former    []uint64          // the record's Removed; it is replaced, never changed
}

// recoveryOptions makes the session reconnect for as long as it lives.
func (m *managedSession) recoveryOptions() user.RecoveryOptions {
	return user.RecoveryOptions{
		Recover: true, Persist: true, Log: m.log, OwnLog: true, Confirmed: m.logFaults,
		OnDisk: func(d *user.Disk) { m.reservationOf(d) },
		Recall: func(ctx context.Context, _ *user.Session) { m.recall(ctx, m) },
	}
}

func (m *managedSession) state() session.State {
	state, _ := m.State()
	return state
}

// close logs out without flushing, and waits for the session's background work.
func (m *managedSession) close() error {
	defer m.work.Wait()
	return m.Close()
}

func (m *managedSession) withLock(f func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f()
}

func (m *managedSession) listDisks() []*disk {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.disks)
}

// diskAt returns the disk of a LUN, or nil.
func (m *managedSession) diskAt(number uint64) *disk {
	m.mu.Lock()
	defer m.mu.Unlock()
	i, found := slices.BinarySearchFunc(m.disks, number, func(d *disk, n uint64) int { return cmp.Compare(d.number(), n) })
	if !found {
		return nil
	}
	return m.disks[i]
}

// save writes the record, unless the session has been logged out.
func (m *managedSession) save() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	nexus := m.Nexus()
	if m.requested != nil {
		nexus.Merge(m.requested)
	}
	return m.saveLocked(nexus)
}

func (m *managedSession) saveLocked(nexus *backend.Nexus) error {
	r := m.record
	r.Nexus, r.Retired, r.Pruned = convert.EncodeNexus(nexus), m.retired, maps.Clone(m.pruned)
	r.Removed = m.former
	if nexus.UsesVerbs() {
		r.Version = api.VerbsRecordVersion
	}
	for _, d := range m.disks {
		convert.RecordDisk(&r, d.lun.Info(), d.formerWWID)
	}
	return m.writeLocked(&r)
}

func (m *managedSession) writeLocked(r *api.Record) error {
	if m.removed {
		return nil
	}
	if err := m.dir.Save(r); err != nil {
		return err
	}
	m.saved = r
	return nil
}

// merge adds another login's paths and LUNs. It records them first, so that I/O never goes to an unrecorded path.
// The caller has locked the session's key.
func (m *managedSession) merge(other *backend.Nexus) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	merged := m.Nexus()
	merged.Merge(other)
	if err := m.saveLocked(merged); err != nil {
		return err
	}
	m.AddPaths(other)
	return nil
}

// insertDisks adds a disk for each LUN, in memory only, and returns those.
func (m *managedSession) insertDisks(luns []*user.Disk, formerWWID func(*user.Disk) string) (added []*disk) {
	for _, l := range luns {
		export := socket.NewExport(m.Session, l, m.record.ReadOnly)
		added = append(added, &disk{lun: l, nbdExport: export, formerWWID: formerWWID(l)})
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, d := range added {
		m.reviveLocked(d.number())
		delete(m.pruned, d.number())
	}
	m.disks = append(m.disks, added...)
	slices.SortFunc(m.disks, func(a, b *disk) int { return cmp.Compare(a.number(), b.number()) })
	return added
}

// openDisks opens disks and adds them. It returns an error for each that fails.
func (m *managedSession) openDisks(ctx context.Context, infos []session.Info) []error {
	luns, failures := m.OpenDisks(ctx, infos)
	if len(luns) == 0 {
		return failures
	}
	return append(m.addDisks(ctx, luns), failures...)
}

// addDisks records new disks, and only then presents them. It returns an error for each that fails, and drops that.
func (m *managedSession) addDisks(ctx context.Context, luns []*user.Disk) (failures []error) {
	added := m.insertDisks(luns, (*user.Disk).OtherWWID) // a new disk has the WWID that Linux gives it
	saveErr := m.save()
	if saveErr != nil && len(added) == 0 {
		return []error{saveErr}
	}
	results := slices.Repeat([]error{saveErr}, len(added))
	if saveErr == nil {
		results = m.present(ctx, added, m.newPresentation(false))
	}
	for i, d := range added {
		if results[i] != nil {
			failures = append(failures, fmt.Errorf("LUN %d: %w", d.number(), results[i]))
			m.dropDisk(d)
		}
	}
	return failures
}

// parallelExports is our choice: how many of a session's exports are made or removed at once.
// The kernel spends most of that time waiting, and each wait takes a thread.
const parallelExports = 32

// present gives disks their exports, and returns the result for each.
func (m *managedSession) present(ctx context.Context, disks []*disk, how presentation) (results []error) {
	var pending []pendingExport
	for i, d := range disks {
		for len(pending) < min(i+parallelExports, len(disks)) {
			pending = append(pending, m.frontend.export(ctx, m, disks[len(pending)], how))
		}
		e, err := pending[i]()
		if err == nil {
			m.withLock(func() { d.export, d.inherited = e, how.takeOver })
		}
		results = append(results, err)
	}
	return results
}

// dropDisk removes a disk that has no export from the session and its record.
func (m *managedSession) dropDisk(d *disk) {
	m.withLock(func() { m.disks = slices.DeleteFunc(m.disks, func(other *disk) bool { return other == d }) })
	m.CloseDisk(d.lun)
	if err := m.save(); err != nil {
		m.log.Warn().Err(err).Msg("cannot record that a disk has gone")
	}
}

// exports returns those of the disks that have one.
func (m *managedSession) exports() (exports []export) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, d := range m.disks {
		if d.export != nil {
			exports = append(exports, d.export)
		}
	}
	return exports
}

// attachment describes the session and its disks.
func (m *managedSession) attachment() backend.Attachment {
	a := m.Attachment()
	a.Frontend, a.Socket, a.Name = backend.Frontend(m.record.Frontend), m.record.Socket, m.record.Name
	m.mu.Lock()
	defer m.mu.Unlock()
	a.Retired, a.Removed = m.retired, m.former
	for _, d := range m.disks {
		if d.export == nil {
			continue
		}
		described := d.describeLocked()
		described.IO = d.lun.IO()
		a.Disks = append(a.Disks, described)
	}
	return a
}

// describe describes one disk, without its counters.
func (m *managedSession) describe(d *disk) backend.Disk {
	m.mu.Lock()
	defer m.mu.Unlock()
	return d.describeLocked()
}
