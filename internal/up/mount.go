package up

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"syscall"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/volume"
)

// mount is an entry of the file, and how far it has come. While it has no Action, Errs says what it waits for.
type mount struct {
	Step
	entry config.Mount
	// found is when its disk first showed, and retry when to repeat a mount that has failed.
	found, retry time.Time
	// mapDue is how long multipathd has for its disk's map. reviewed says that the map's settings have been looked at.
	mapDue   time.Time
	reviewed bool
	said     string
	saidAt   time.Time
	// routine says that it only waits for its turn.
	routine bool
	// search finds its file system. layered says that it has looked into a container or a volume group since found.
	search  volume.Search
	layered bool
	// judged has the bases that this attempt may use as they are, each with any warning.
	judged map[string]error
}

// mounts returns the file's, parents first.
func (rc *Reconciler) mounts() (mounts []*mount) {
	for _, e := range rc.Desired.Mounts {
		if e.Path == "/" { // only a boot has a use for it
			continue
		}
		mounts = append(mounts, &mount{
			Step: Step{IsMount: true, Name: e.Path, Source: e.Source.String(), Optional: e.Optional}, entry: e,
			search: volume.Search{Root: rc.Root},
		})
	}
	slices.SortStableFunc(mounts, func(a, b *mount) int {
		return cmp.Compare(volume.Canonical(a.Name), volume.Canonical(b.Name))
	})
	return mounts
}

// rootSteps says why the file's mount on / is left out, if it has one.
func (rc *Reconciler) rootSteps() (steps []Step) {
	for _, e := range rc.Desired.Mounts {
		if e.Path == "/" {
			steps = append(steps, Step{
				IsMount: true, Name: e.Path, Action: Skip, Source: e.Source.String(),
				Errs: []error{errors.New("only `srpinit boot` mounts the root")},
			})
		}
	}
	return steps
}

func (m *mount) set(action Action, err error) {
	m.Action, m.Errs, m.routine = action, nil, errors.Is(err, errUntried)
	if err != nil {
		m.Errs, m.Devices = []error{fmt.Errorf("mount %s: %w", m.Name, err)}, nil
	}
}

func (m *mount) keep(device string) {
	m.Devices = []string{device}
	if m.Action != Mount {
		m.set(Keep, nil)
	}
}

func (m *mount) missing() bool {
	return m.Action == "" && len(m.Errs) > 0 && errors.Is(m.Errs[0], volume.ErrMissing)
}

// awaitsMap reports whether m has its disk, and waits for multipathd. The reason then changes with each path.
func (m *mount) awaitsMap() bool { return m.Action == "" && !m.found.IsZero() }

// parentOf returns the nearest of the mounts that m lies in, or nil.
func parentOf(m *mount, mounts []*mount) *mount {
	path := volume.Canonical(m.Name)
	for _, other := range slices.Backward(mounts[:slices.Index(mounts, m)]) {
		if volume.Below(path, volume.Canonical(other.Name)) {
			return other
		}
	}
	return nil
}

var errPathDown = errcode.Wrap(errcode.TimedOut, errors.New("the path to its disk is down"),
	"`srpinit status` says why.")

// mountIfPossible mounts m if it can. find is asked only if that takes a look at the disks.
func (s *survey) mountIfPossible(ctx context.Context, m, parent *mount, find func() (volume.Volume, error)) {
	present, made := s.table.At(m.Name), s.record.Mounts[m.Name]
	switch state := s.stateOf(m.Name); {
	case state == absent:
	case state == dead:
		present = ""
	case !made.isOf(m.entry):
		m.set(Fail,
			errcode.Wrap(errcode.InUse, errors.New("it is still mounted with the config file's earlier settings"),
				"Stop what uses it, and run `srpinit up` again."))
		return
	case state == failing:
		m.set(Fail, errFailing)
		return
	case state == pathless:
		m.set("", errPathless)
		return
	default:
		made.Optional = m.Optional
		s.record.Mounts[m.Name] = made
		m.keep(present)
		s.reviewMap(ctx, m, present)
		return
	}
	// A parent that was too busy to change must not cost the mounts in it.
	if parent != nil && !parent.IsUp() && s.stateOf(parent.Name) != alive && present == "" {
		err := fmt.Errorf("it lies in %s, which is not mounted", parent.Name)
		m.set(parent.Action, errcode.Wrap(errcode.NotFound, err, ""))
		m.routine = parent.routine
		return
	}
	s.openAndPlace(ctx, m, present, find)
	// An optional mount is awaited once its disk has shown. A layer that turns out to lack its source was not that disk.
	if m.Action != "" || m.layered && (m.missing() || errors.Is(errors.Join(m.Errs...), volume.ErrUnread)) {
		m.found, m.layered = time.Time{}, false
	}
	if m.Action != "" {
		m.search = volume.Search{Root: s.Root}
	}
}

// openAndPlace repeats the search for m after each layer that it has opened.
func (s *survey) openAndPlace(ctx context.Context, m *mount, present string, find func() (volume.Volume, error)) {
	m.judged = make(map[string]error)
	opened := make(map[string]bool)
	for {
		v, err := find()
		closed, isClosed := errors.AsType[*volume.ClosedError](err)
		if !isClosed || opened[closed.Key()] { // another program may have closed it again
			s.place(ctx, m, present, v, err)
			return
		}
		opened[closed.Key()] = true
		proceeds := s.open(ctx, m, closed)
		m.layered = m.layered || proceeds || closed.PassOver != nil
		if !proceeds {
			return
		}
	}
}

// place acts on what the search for m's disk has returned.
func (s *survey) place(ctx context.Context, m *mount, present string, v volume.Volume, err error) {
	switch {
	case present != "" && present == v.Path:
		m.keep(present)
		s.remember(m, v)
	case errors.Is(err, volume.ErrClash):
		m.set(Fail, errcode.Wrap(errcode.Failed, err, "Name the one that you mean as TARGET/LUN. "+backend.AfterClash))
	case errors.Is(err, volume.ErrAmbiguous):
		m.set(Fail, errcode.Wrap(errcode.Failed, err, "Name the one that you mean by its WWID."))
	case errors.Is(err, volume.ErrUnread):
		m.set("", errcode.Wrap(errcode.TimedOut, err,
			"Repair that disk or log it out, or name the source by its WWID."))
	case isFinalFailure(err):
		m.set(Fail, s.explainLayer(err))
	case errors.Is(err, volume.ErrMissing):
		_, next := s.adviceOn(err)
		m.set("", errcode.Wrap(errcode.NotFound, err,
			cmp.Or(next, "`srpinit status` shows the disks and their WWIDs, and blkid their labels and UUIDs.")))
	case err != nil:
		m.set("", err)
	case s.obstacle(m) != nil:
		m.set(Fail, s.obstacle(m))
	case v.Disk.Down:
		m.set("", errPathDown)
	default:
		s.mount(ctx, m, v)
	}
}

// obstacle names a mount that m would hide.
func (s *survey) obstacle(m *mount) error {
	path, leaving := volume.Canonical(m.Name), s.deadIn(m)
	for other, device := range s.table {
		if (other == path || volume.Below(other, path)) &&
			!slices.ContainsFunc(leaving, func(p string) bool { return volume.Canonical(p) == other }) {
			return errcode.Wrap(errcode.InUse, fmt.Errorf("it would hide %s on %s", device, other), "Unmount that first.")
		}
	}
	return nil
}

func (s *survey) mount(ctx context.Context, m *mount, v volume.Volume) {
	verdict := s.judgeBases(ctx, m, v.Bases())
	switch {
	case verdict.refusal != nil:
		m.set(Fail, verdict.refusal)
		return
	case verdict.wait != nil:
		m.set("", verdict.wait)
		return
	}
	if err := v.CheckContent(!s.dry); err != nil {
		m.set(Fail, s.explainLayer(err))
		return
	}
	err := s.clearDead(ctx, m)
	if err == nil && s.dry {
		err = s.check(ctx, m, v)
	} else if err == nil {
		err = s.alone(v.Bases(), func() error { return s.checkAndMount(ctx, m, v) })
	}
	if errors.Is(err, errBeingChecked) {
		m.set("", err)
		return
	} else if err != nil {
		m.set(Fail, err)
		return
	}
	m.Devices = []string{v.Path}
	m.set(Mount, nil)
	s.remember(m, v)
	for _, base := range v.Bases() {
		s.warn(m, base.Path, m.judged[base.Path])
	}
	m.reviewed = false
	s.reviewMap(ctx, m, v.Path)
}

// alone calls use unless another path to one of the bases is in use, as a file system that is mounted through two
// devices destroys itself.
func (s *survey) alone(bases []volume.Volume, use func() error) error {
	var claims blockdev.Claims
	defer claims.Release()
	disks := s.disks(s.all, nil)
	for i, v := range bases {
		if slices.ContainsFunc(bases[:i], func(earlier volume.Volume) bool { return earlier.Device == v.Device }) {
			continue
		}
		if err := v.ClaimOtherPaths(disks, &claims); errors.Is(err, blockdev.ErrHeld) {
			if clash := volume.Clash(v.Disk, disks); clash != nil {
				return errcode.Wrap(errcode.InUse, fmt.Errorf("%w; %w", err, clash), backend.AfterClash)
			}
			return errcode.Wrap(errcode.InUse, err,
				"Release that path first. It may be mounted in a container, or still be in use after a lazy unmount.")
		} else if err != nil {
			return explainMount(err)
		}
	}
	return use()
}

func (s *survey) checkAndMount(ctx context.Context, m *mount, v volume.Volume) error {
	if err := s.check(ctx, m, v); err != nil {
		return err
	}
	ctx, cancel := s.afterCheck(ctx)
	defer cancel()
	if err := v.Mount(ctx, m.entry); err != nil {
		return explainMount(err)
	}
	s.table[volume.Canonical(m.Name)] = v.Path
	if slices.ContainsFunc(v.Bases(), func(base volume.Volume) bool { return base.Disk.Kernel }) {
		s.host.Kernel.Tune(ctx)
	}
	return nil
}

func (s *survey) remember(m *mount, v volume.Volume) {
	s.record.Mounts[m.Name] = mountRecord{
		Source: m.Source, Type: m.entry.Type, Options: m.entry.Options, Device: v.Path, WWID: v.Disk.WWID,
		Optional: m.Optional, LUKS: containersOf(m.entry), Opened: openedFor(m),
	}
}

func explainMount(err error) error {
	switch {
	case errors.Is(err, volume.ErrNoFileSystem):
		return errcode.Wrap(errcode.Failed, err,
			"srpinit never formats a disk. If there is one, state its type; if it is on a partition, add -partN to the source.")
	case errors.Is(err, syscall.EBUSY):
		return errcode.Wrap(errcode.InUse, err,
			"Device-mapper, RAID or swap holds the disk, "+
				"or it is mounted elsewhere with a different ro or rw option; lsblk shows which.")
	case errors.Is(err, fs.ErrPermission):
		return errcode.Wrap(errcode.Failed, err, "Mounting needs root.")
	}
	return errcode.Wrap(errcode.Failed, err, "Check its type and options; dmesg has the kernel's reason.")
}
