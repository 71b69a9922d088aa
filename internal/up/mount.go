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
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/sysfs"
	"github.com/srpinit/srpinit/internal/volume"
)

// mount is an entry of the file, and how far it has come. While it has no Action, Errs says what it waits for.
type mount struct {
	Step
	entry config.Mount
	// found is when its disk first showed, and retry when to repeat a mount that has failed.
	found, retry time.Time
	said         string
}

// mounts returns the file's, parents first.
func (m *Machine) mounts() (mounts []*mount) {
	for _, e := range m.Config.Mounts {
		if e.Path == "/" { // only a boot has a use for it
			continue
		}
		mounts = append(mounts, &mount{Step: Step{IsMount: true, Name: e.Path, Source: e.Source.String(), Optional: e.Optional}, entry: e})
	}
	slices.SortStableFunc(mounts, func(a, b *mount) int { return cmp.Compare(volume.Canonical(a.Name), volume.Canonical(b.Name)) })
	return mounts
}

func (m *mount) set(action Action, err error) {
	if m.Action, m.Errs = action, nil; err != nil {
		m.Errs, m.Devices = []error{fmt.Errorf("mount %s: %w", m.Name, err)}, nil
	}
}

func (m *mount) keep(device string) {
	if m.Devices = []string{device}; m.Action != Mount {
		m.set(Keep, nil)
	}
}

func (m *mount) missing() bool {
	return m.Action == "" && len(m.Errs) > 0 && errors.Is(m.Errs[0], volume.ErrMissing)
}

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

// multipathTime is our choice: how long multipathd gets to join a LUN's paths.
const multipathTime = 5 * time.Second

var errPathDown = attach.Fail(attach.TimedOut, errors.New("the path to its disk is down"), "`srpinit status` says why.")

// bring mounts m if it can. find is asked only if that takes a look at the disks.
func (s *survey) bring(ctx context.Context, m, parent *mount, find func() (volume.Volume, error)) {
	present := s.table.At(m.Name)
	if made, ok := s.record.Mounts[m.Name]; ok && made.Device == present && made.isOf(m.entry) {
		m.keep(present)
		return
	} else if ok && made.Device == present {
		m.set(Fail, attach.Fail(attach.InUse, errors.New("it is still mounted as the file had it before"), "Stop what uses it, and run `srpinit up` again."))
		return
	}
	if parent != nil && !parent.IsUp() && present == "" {
		m.set(parent.Action, attach.Fail(attach.NotFound, fmt.Errorf("it lies in %s, which is not mounted", parent.Name), ""))
		return
	}
	v, err := find()
	switch {
	case errors.Is(err, volume.ErrAmbiguous):
		m.set(Fail, attach.Fail(attach.Failed, err, "Name the one that you mean by its WWID."))
	case errors.Is(err, volume.ErrMissing):
		m.set("", attach.Fail(attach.NotFound, err, "`srpinit status` shows the disks and their WWIDs, and blkid their labels and UUIDs."))
	case err != nil:
		m.set("", err)
	case present == v.Path:
		m.keep(present)
		s.remember(m, v)
	case s.obstacle(m) != nil:
		m.set(Fail, attach.Fail(attach.InUse, s.obstacle(m), "Unmount that first."))
	case v.Disk.Down:
		m.set("", errPathDown)
	default:
		s.mount(ctx, m, v)
	}
}

// obstacle names a mount that m would hide.
func (s *survey) obstacle(m *mount) error {
	path := volume.Canonical(m.Name)
	for other, device := range s.table {
		if other == path || volume.Below(other, path) {
			return fmt.Errorf("it would hide %s on %s", device, other)
		}
	}
	return nil
}

func (s *survey) mount(ctx context.Context, m *mount, v volume.Volume) {
	if m.found.IsZero() {
		m.found = time.Now()
	}
	if !s.dry && v.Unjoined && !v.Disk.Mounted && time.Since(m.found) < multipathTime && sysfs.At(s.Root).Has("run/multipathd.pid") {
		m.set("", attach.Fail(attach.TimedOut, errors.New("multipathd is yet to join its disk's paths"), ""))
		return
	}
	if !s.dry {
		if err := v.Mount(ctx, m.entry); err != nil {
			m.set(Fail, explainMount(err))
			return
		}
		if s.table[volume.Canonical(m.Name)] = v.Path; v.Unjoined {
			s.log().Warn().Str("mount", m.Name).Str("device", v.Path).Msg("the disk has several paths but no dm-multipath device, so only this one is used")
		}
	}
	m.Devices, m.found = []string{v.Path}, time.Time{}
	m.set(Mount, nil)
	s.remember(m, v)
}

func (s *survey) remember(m *mount, v volume.Volume) {
	s.record.Mounts[m.Name] = mountRecord{m.Source, m.entry.Type, m.entry.Options, v.Path, v.Disk.WWID}
}

func explainMount(err error) error {
	switch {
	case errors.Is(err, volume.ErrNoFileSystem):
		return attach.Fail(attach.Failed, err, "srpinit never formats a disk. If there is one, state its type; if it is on a partition, add -partN to the source.")
	case errors.Is(err, syscall.EBUSY):
		return attach.Fail(attach.InUse, err, "A mapper, RAID or swap holds the disk, or it is mounted elsewhere with another of ro and rw; lsblk shows which.")
	case errors.Is(err, fs.ErrPermission):
		return attach.Fail(attach.Failed, err, "Mounting needs root.")
	}
	return attach.Fail(attach.Failed, err, "Check its type and options; dmesg has the kernel's reason.")
}
