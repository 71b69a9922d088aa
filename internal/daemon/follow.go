package daemon

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/wire"
)

// Our choices. With the client's [client.Backend.Tend], a change reaches a block device within a minute.
const (
	defaultFollowPeriod = 15 * time.Second
	// followTime bounds one round. A LUN that is not ready keeps other requests from its session for half of that.
	followTime = 12 * time.Second
)

// followAll keeps the sessions' disks as their targets have them, until ctx ends. No session holds another up.
func (r *registry) followAll(ctx context.Context, period time.Duration) {
	var rounds sync.WaitGroup
	defer rounds.Wait()
	for tick := time.Tick(period); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		for _, m := range r.list() {
			if !m.following.TryLock() {
				continue
			}
			rounds.Go(func() {
				defer m.following.Unlock()
				r.follow(ctx, m)
			})
		}
	}
}

// follow adds a session's new LUNs, and passes growth and write protection on. It removes no disk:
// only a client can tell that a device is unused, and only a person may put another disk in a disk's place.
func (r *registry) follow(ctx context.Context, m *managedSession) {
	round, cancel := context.WithTimeout(ctx, followTime)
	defer cancel()
	listed, err := m.check(round)
	if err != nil {
		return // the session logs the loss of a path
	}
	outdated := m.outdatedDisks()
	if len(outdated) == 0 && len(m.missingLUNs(listed)) == 0 {
		m.followFailures = nil
		return
	}
	unlock, err := r.lockKey(round, m.Nexus().Key())
	if err != nil {
		return
	}
	defer unlock()
	if r.byName(m.record.Name) != m { // it has been logged out meanwhile
		return
	}
	failures := m.refreshDisks(round, outdated)
	failures = append(failures, m.addMissing(round, listed, true)...)
	if ctx.Err() == nil {
		m.logNewFailures(failures)
	}
}

// outdatedDisks returns those whose size or write protection is no longer that of their exports.
func (m *managedSession) outdatedDisks() (outdated []*disk) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, d := range m.disks {
		info := d.lun.Info()
		behind := info.Size > d.nbdExport.Len() || info.ReadOnly != d.nbdExport.Protected()
		if fault, _ := d.faultLocked(); !fault.Lost() && (behind || d.condition.Outdated) {
			outdated = append(outdated, d)
		}
	}
	return outdated
}

// logNewFailures logs those failures of a round that the round before did not have.
func (m *managedSession) logNewFailures(failures []error) {
	var texts []string
	for _, err := range failures {
		text := wire.Line(err.Error())
		if !slices.Contains(m.followFailures, text) {
			m.log.Warn().Str("error", text).Msg("cannot follow a change of the target's LUNs; trying again")
		}
		texts = append(texts, text)
	}
	m.followFailures = texts
}
