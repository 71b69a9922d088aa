package up

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/resolve"
)

// lunSet is some LUNs. An empty one is all of them.
type lunSet []uint64

func (set lunSet) has(lun uint64) bool { return len(set) == 0 || slices.Contains(set, lun) }

func (set lunSet) covers(other lunSet) bool {
	return len(set) == 0 || len(other) > 0 && !slices.ContainsFunc(other, func(lun uint64) bool { return !set.has(lun) })
}

// lunsIn returns the LUNs that some sessions have, in order.
func lunsIn(sessions []backend.Attachment) (luns []uint64) {
	for _, a := range sessions {
		for _, d := range a.Disks {
			luns = append(luns, d.Number)
		}
	}
	slices.Sort(luns)
	return slices.Compact(luns)
}

// disksAt returns each path's disk at a LUN.
func disksAt(sessions []backend.Attachment, lun uint64) (disks []backend.Disk) {
	for _, a := range sessions {
		for _, d := range a.Disks {
			if d.Number == lun {
				disks = append(disks, d)
			}
		}
	}
	return disks
}

func lunStep(target string, action Action, lun uint64, sessions []backend.Attachment) Step {
	step := Step{Name: target, Action: action, Source: fmt.Sprint("LUN ", lun), aside: true}
	for _, d := range disksAt(sessions, lun) {
		if d.Device != "" {
			step.Devices = append(step.Devices, d.Device)
		}
	}
	return step
}

// wants returns the LUNs that r's targets ask of some sessions. ok is false if r has none of them.
func (r *record) wants(sessions []backend.Attachment) (luns lunSet, ok bool) {
	var lists [][]uint64
	for _, a := range sessions {
		if _, made := r.Sessions[a.Key()]; made && len(r.Targets) == 0 { // the first release did not say
			return nil, true
		}
		for _, t := range r.Targets {
			if _, has := t.Paths[a.Key()]; has {
				lists = append(lists, t.LUNs)
			}
		}
	}
	if len(lists) == 0 {
		return nil, false
	}
	return mergeAll(lists), true
}

// retireDropped retires the LUNs that the file has asked for, and no longer does.
// What a login by hand has added to a session is not the file's, and stays.
func (s *survey) retireDropped(ctx context.Context) (steps []Step) {
	for _, t := range s.record.Targets {
		sessions, asked, wanted := s.record.lunsOn(t, s.sessions)
		if !wanted.covers(asked) {
			steps = append(steps, s.retire(ctx, t, sessions, asked, wanted)...)
		}
	}
	return steps
}

// hasDroppedLUNs reports whether retireDropped has work, as when a path has come back with its old LUNs.
func (r *record) hasDroppedLUNs(all []backend.Attachment) bool {
	return slices.ContainsFunc(r.Targets, func(t *targetRecord) bool {
		_, asked, wanted := r.lunsOn(t, all)
		return !wanted.covers(asked)
	})
}

// lunsOn returns t's sessions, the LUNs that the file has asked of them, and those that it still wants.
func (r *record) lunsOn(t *targetRecord, all []backend.Attachment) (own []backend.Attachment, asked, wanted lunSet) {
	own = slices.DeleteFunc(slices.Clone(all), func(a backend.Attachment) bool {
		_, has := t.Paths[a.Key()]
		return !has
	})
	wanted, _ = r.wants(own)
	asked = wanted
	for _, a := range own {
		asked = resolve.MergeLUNs(asked, t.Paths[a.Key()].LUNs)
	}
	return own, asked, wanted
}

// retire takes a target's sessions from the LUNs that were asked of them to those that are wanted.
func (s *survey) retire(
	ctx context.Context, t *targetRecord, sessions []backend.Attachment, asked, wanted lunSet,
) (steps []Step) {
	kept, leaving := slices.Clone(wanted), []uint64(nil)
	others := s.othersWants(sessions)
	for _, other := range others {
		kept = resolve.MergeLUNs(kept, other.luns)
	}
	for _, lun := range lunsIn(sessions) {
		if wanted.has(lun) {
			continue
		}
		reason := whyKept(lun, sessions, others)
		switch {
		case !asked.has(lun):
			kept = resolve.MergeLUNs(kept, []uint64{lun})
		case reason != nil:
			step := lunStep(t.Name, Skip, lun, sessions)
			step.Errs = []error{reason}
			steps = append(steps, step)
		default:
			leaving = append(leaving, lun)
		}
	}
	stays, failure := s.limit(ctx, sessions, kept, leaving)
	for _, lun := range leaving {
		step := lunStep(t.Name, Retire, lun, sessions)
		if stays[lun] != nil {
			step.Action, step.Errs = Fail, []error{explainStay(t.Name, lun, stays[lun])}
		}
		steps = append(steps, step)
	}
	if failure != nil && len(stays) == 0 {
		err := fmt.Errorf("target %s: apply its luns: %w", t.Name, failure)
		steps = append(steps, Step{Name: t.Name, Action: Fail, Optional: t.Optional, Errs: []error{err}, aside: true})
	}
	if failure == nil && len(stays) == 0 {
		s.record.setAsked(sessions, wanted)
	}
	return steps
}

// fileWants is the LUNs that a config file or a boot asks of some sessions.
type fileWants struct {
	file string
	luns lunSet
}

func (s *survey) othersWants(sessions []backend.Attachment) (others []fileWants) {
	for _, r := range recordsIn(s.RunDir) {
		luns, ok := r.wants(sessions)
		if ok && r.File != s.Desired.Name {
			others = append(others, fileWants{r.File, luns})
		}
	}
	return others
}

// whyKept returns the reason why a LUN is not the file's alone to retire, or nil.
func whyKept(lun uint64, sessions []backend.Attachment, others []fileWants) error {
	i := slices.IndexFunc(others, func(other fileWants) bool { return other.luns.has(lun) })
	if i >= 0 {
		return fmt.Errorf("%s uses it too", others[i].file)
	}
	if !slices.ContainsFunc(sessions, isOurs) {
		return errors.New("another program has made its sessions")
	}
	return nil
}

func isOurs(a backend.Attachment) bool { return a.Ours }

// limit leaves the sessions only some LUNs. It returns why each of those that should leave has not.
func (s *survey) limit(
	ctx context.Context, sessions []backend.Attachment, kept, leaving []uint64,
) (stays map[uint64]error, failure error) {
	stays = make(map[uint64]error)
	if s.dry {
		for _, lun := range leaving {
			disks := disksAt(sessions, lun)
			if err := cmp.Or(s.held(disks), s.opened(disks)); err != nil {
				stays[lun] = err
			} else {
				s.dropLUN(sessions, lun)
			}
		}
		return stays, nil
	}
	if len(kept) == 0 { // another file wants all
		return stays, nil
	}
	_, failures := s.host.Limit(ctx, sessions, kept)
	s.readSessions(ctx)
	after := slices.DeleteFunc(slices.Clone(s.sessions), func(a backend.Attachment) bool {
		return !a.Ours || !hasSession(sessions, a.Name)
	})
	for _, lun := range leaving {
		if len(disksAt(after, lun)) == 0 {
			continue
		}
		stays[lun] = errors.New("it has not gone yet")
		if len(failures) > 0 {
			about := func(err error) bool { return mentions(err.Error(), fmt.Sprint("LUN ", lun)) }
			stays[lun] = failures[max(0, slices.IndexFunc(failures, about))]
		}
	}
	return stays, errors.Join(failures...)
}

// dropLUN makes a dry run's survey look as it would after a LUN is retired.
func (s *survey) dropLUN(sessions []backend.Attachment, lun uint64) {
	for i, a := range s.sessions {
		if a.Ours && hasSession(sessions, a.Name) {
			s.sessions[i].Disks = slices.DeleteFunc(slices.Clone(a.Disks), func(d backend.Disk) bool {
				return d.Number == lun
			})
		}
	}
}

func explainStay(target string, lun uint64, cause error) error {
	err := fmt.Errorf("target %s: cannot retire LUN %d: %w", target, lun, cause)
	if errors.Is(cause, blockdev.ErrHeld) {
		return errcode.Wrap(errcode.InUse, err, "Release it, and run `srpinit up` again.")
	}
	return err
}

// setAsked notes that the file has no other LUNs on some sessions.
func (r *record) setAsked(sessions []backend.Attachment, luns []uint64) {
	for _, t := range r.Targets {
		for key, p := range t.Paths {
			if hasKey(sessions, key) {
				p.LUNs = luns
				t.Paths[key] = p
			}
		}
	}
}

// noteBefore keeps what each target has before its first login, so that its steps can tell what is new.
func (s *survey) noteBefore(targets []*target) {
	for _, t := range targets {
		t.before = s.sessions
		t.hadAllLUNs = true
		for _, p := range s.record.pathsOf(t.entry, s.Desired.Rules) {
			t.hadAllLUNs = t.hadAllLUNs && len(p.LUNs) == 0
		}
	}
}

// earlier returns t's sessions as they were before its first login.
func (t *target) earlier() []backend.Attachment {
	return slices.DeleteFunc(slices.Clone(t.before), func(a backend.Attachment) bool {
		return !hasKey(t.Sessions, a.Key())
	})
}

// addedLUNSteps returns a step for each LUN that the file adds to sessions that t already had.
// Unless planned, it leaves out those that have not come.
func (t *target) addedLUNSteps(planned bool) (steps []Step) {
	earlier, wanted := t.earlier(), lunsOf(t.entry)
	if !slices.ContainsFunc(earlier, isOurs) || t.Name == fabricName {
		return nil
	}
	if len(wanted) == 0 && !t.hadAllLUNs {
		return []Step{{Name: t.Name, Action: Attach, Source: "all LUNs", Optional: t.Optional, aside: true}}
	}
	for _, lun := range slices.Compact(slices.Sorted(slices.Values(wanted))) {
		if len(disksAt(earlier, lun)) == 0 && (planned || len(disksAt(t.Sessions, lun)) > 0) {
			step := lunStep(t.Name, Attach, lun, t.Sessions)
			step.Optional = t.Optional
			steps = append(steps, step)
		}
	}
	return steps
}
