package user

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/acl"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/session"
)

// sighting is a LUN as one path shows it, under the session's number.
type sighting struct {
	disk.Found
	key string
}

// numbersOn returns the wanted LUNs as the paths with a key number them. None means all.
func numbersOn(n *backend.Nexus, key string) (numbers []uint64) {
	for _, lun := range n.LUNs {
		number, _ := n.NumberOn(key, lun) // the caller drops a number that stands for another LUN
		numbers = append(numbers, number)
	}
	return numbers
}

// scan describes the disks that have these numbers, or all. It asks every path that runs, and fails if none answers.
func (s *Session) scan(ctx context.Context, luns []uint64) ([]disk.Found, error) {
	running, plan := s.runningPaths(), s.Nexus()
	if len(running) == 0 {
		_, why := s.State()
		return nil, cmp.Or(why, backend.ErrNoPath)
	}
	plan.LUNs = luns
	views, err := fanout.Collect(len(running), running, func(p *path) ([]sighting, error) { return p.scan(ctx, plan) })
	if len(views) == 0 {
		return nil, err
	}
	best := make(map[uint64]sighting)
	for _, seen := range slices.Concat(views...) {
		was, had := best[seen.Info.Number]
		if !had || was.Err != nil && seen.Err == nil {
			best[seen.Info.Number] = seen
		}
	}
	var found []disk.Found
	for _, lun := range slices.Sorted(maps.Keys(best)) {
		seen := best[lun]
		if seen.Err == nil && seen.key != plan.Key() {
			seen.Err = s.checkJoined(seen, best)
		}
		found = append(found, seen.Found)
	}
	return found, nil
}

func (p *path) scan(ctx context.Context, plan *backend.Nexus) (seen []sighting, err error) {
	ctx, stop := p.whileUp(ctx)
	defer stop()
	found, err := disk.Scan(ctx, p.nexus.Load(), p.s.diskConfig(), numbersOn(plan, p.key)...)
	for _, f := range found {
		lun, ok := plan.NumberFrom(p.key, f.Info.Number)
		if ok && (len(plan.LUNs) == 0 || slices.Contains(plan.LUNs, lun)) {
			f.Info.Number = lun
			seen = append(seen, sighting{f, p.key})
		}
	}
	return seen, err
}

// checkJoined fails unless a LUN that only a joined service shows can be told from the session's other disks.
func (s *Session) checkJoined(seen sighting, all map[uint64]sighting) error {
	const hint = "Log out, and log in again."
	if seen.Info.WWID == "" {
		return errcode.Wrap(errcode.Failed, errors.New("it has no WWID, and is behind a joined path"), hint)
	}
	var others []session.Info
	for _, other := range all {
		if other.key != seen.key {
			others = append(others, session.Info(other.Info))
		}
	}
	for _, d := range s.listDisks() {
		info := d.Info()
		if info.Number == seen.Info.Number {
			return nil
		}
		others = append(others, info)
	}
	for _, other := range others {
		if other.WWID == seen.Info.WWID {
			return errcode.Wrap(errcode.Failed, fmt.Errorf("it has the WWID of LUN %d", other.Number), hint)
		}
	}
	return nil
}

// Find describes the disks that have these numbers, or all disks if there are no numbers. It opens none.
// It returns a failure for each LUN that does not answer. While no path runs, it waits for one.
func (s *Session) Find(ctx context.Context, numbers []uint64) (infos []session.Info, failures []error) {
	var found []disk.Found
	for {
		s.await(ctx, func() bool {
			state, _ := s.State()
			return state != session.Paused
		})
		var err error
		found, err = s.scan(ctx, numbers)
		if err == nil {
			break
		}
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		if state, _ := s.State(); state != session.Paused || ctx.Err() != nil {
			return nil, []error{s.SuspectMTU(fmt.Errorf("scan for disks: %w", err))}
		}
	}
	for _, f := range found {
		if f.Err != nil {
			failures = append(failures, s.explainLUN(f.Info.Number, f.Err))
		} else {
			infos = append(infos, session.Info(f.Info))
		}
	}
	if len(failures) > 0 || len(numbers) == 0 || slices.Equal(numbers, s.Nexus().LUNs) {
		s.incomplete.Store(len(failures) > 0)
	}
	return infos, failures
}

// OpenDisks opens disks that [Session.Find] has described. It returns a failure for each that works on no path.
func (s *Session) OpenDisks(ctx context.Context, infos []session.Info) ([]*Disk, []error) {
	disks, err := fanout.Collect(parallelDisks, infos, func(info session.Info) (*Disk, error) {
		d := s.addDisk(func(cfg disk.Config) *disk.Disk { return disk.New(disk.Info(info), cfg) })
		if err := d.Confirm(ctx); err != nil {
			s.CloseDisk(d)
			return nil, s.explainLUN(info.Number, err)
		}
		return d, nil
	})
	if err != nil {
		s.incomplete.Store(true)
	}
	return disks, errcode.Split(err)
}

// CheckWanted returns a failure unless there is a disk, and one at each wanted LUN.
func (s *Session) CheckWanted(infos []session.Info) []error {
	n := s.Nexus()
	p := n.Paths[n.Active]
	initiator, _, _ := p.PortIDs() // they have logged in
	err := backend.CheckLUNs(n.LUNs, infos, func(info session.Info) uint64 { return info.Number }, initiator.String())
	if err != nil {
		return []error{acl.ExplainNoDisk(err, initiator, Origin(p))}
	}
	return nil
}

// Incomplete reports whether a wanted LUN may have been left out. Only a scan that opens them all ends that.
func (s *Session) Incomplete() bool { return s.incomplete.Load() }

// explainLUN gives a hint to the failure of one LUN of a session that works.
func (s *Session) explainLUN(number uint64, err error) error {
	err = fmt.Errorf("scan for disks: %w", &session.LUNError{LUN: number, Err: err})
	if errors.Is(err, disk.ErrStandby) {
		return errcode.Wrap(errcode.Failed, err,
			"Log in to a target port where it is active, or run `srpinit rescan` once it is active on this one.")
	}
	command, ok := errors.AsType[*disk.CommandError](err)
	if ok && command.SenseKey == uint8(scsi.NotReady) {
		return errcode.Wrap(errcode.Failed, err, "Run `srpinit rescan` once the target has made it ready.")
	}
	return s.SuspectMTU(err)
}

// SuspectMTU is [errcode.SuspectMTU] for the session's kind of port.
func (s *Session) SuspectMTU(err error) error {
	return errcode.SuspectMTU(err, s.lastActive().Adapter != "")
}
