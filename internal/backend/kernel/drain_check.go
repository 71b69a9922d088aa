package kernel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/multipath"
)

// diskPath is a disk as one session has it.
type diskPath struct {
	backend.Disk
	session backend.Attachment
}

func diskPaths(sessions []backend.Attachment) (paths []diskPath) {
	for _, a := range sessions {
		for _, d := range a.Disks {
			if a.Frontend == backend.Kernel && d.Fault != backend.FaultGone {
				paths = append(paths, diskPath{d, a})
			}
		}
	}
	return paths
}

// CheckDrain fails unless every user of the leaving sessions' disks goes through a map that has an active path in one
// of the staying sessions. Both have just been checked.
func (b *Backend) CheckDrain(ctx context.Context, leaving, staying []backend.Attachment) error {
	going, others := diskPaths(leaving), diskPaths(staying)
	var devices []blockdev.Device
	var maps []multipath.Map
	for _, p := range going {
		device := b.driver.Block(p.Device)
		devices = append(devices, device)
		if m, mapped := multipath.MapOn(device); mapped && !slices.Contains(maps, m) {
			maps = append(maps, m)
		}
	}
	for _, other := range others {
		if slices.ContainsFunc(going, other.sameDisk) {
			devices = append(devices, b.driver.Block(other.Device))
		}
	}
	if err := checkDirectUse(ctx, devices); err != nil {
		return err
	}
	for _, m := range maps {
		if err := b.checkOtherPaths(ctx, m, others); err != nil {
			return err
		}
	}
	return nil
}

func (p diskPath) sameDisk(other diskPath) bool {
	return p.WWID != "" && p.WWID == other.WWID && !backend.WWIDClash(p.Info, other.Info)
}

// checkDirectUse fails if something uses one of the paths, other than through a map.
func checkDirectUse(ctx context.Context, paths []blockdev.Device) error {
	for _, path := range paths {
		if _, mapped := multipath.MapOn(path); mapped {
			continue
		}
		if uses := path.Uses(); len(uses) > 0 {
			return directUseError(path, uses)
		}
	}
	var openers map[blockdev.Device]blockdev.Uses
	held := blockdev.StaysOpen(ctx, func() bool {
		openers = blockdev.Openers(paths, ibsrp.HelperName)
		paths = slices.DeleteFunc(paths, func(path blockdev.Device) bool { return len(openers[path]) == 0 })
		return len(paths) > 0
	})
	if held {
		return directUseError(paths[0], openers[paths[0]])
	}
	return nil
}

func directUseError(path blockdev.Device, uses blockdev.Uses) error {
	err := fmt.Errorf("%s %w, and not through a multipath map: %s", path.Path, blockdev.ErrHeld, uses.Describe(path))
	return errcode.Wrap(errcode.InUse, err,
		"Release it, or use the disk through a multipath map. --force drains anyway, and fails the I/O on this port.")
}

// checkOtherPaths fails unless one of others is an active path of m.
func (b *Backend) checkOtherPaths(ctx context.Context, m multipath.Map, others []diskPath) error {
	var reasons []string
	members := m.Paths()
	for _, p := range others {
		if !slices.Contains(members, p.Device) {
			continue
		}
		obstacle := p.obstacle()
		if obstacle == "" {
			var err error
			obstacle, err = b.Multipathd().Obstacle(ctx, m, b.driver.Block(p.Device))
			if err != nil {
				return errcode.NeedsRoot(fmt.Errorf("check the paths of the multipath map %s: %w", m.Name(), err))
			}
		}
		if obstacle == "" {
			return nil
		}
		reasons = append(reasons, fmt.Sprintf("%s to %s from %s: %s", p.Device, p.session.Address, p.session.Port, obstacle))
	}
	summary := fmt.Sprintf("the multipath map %s has no other active path", m.Name())
	if uses := m.Uses(); len(uses) > 0 {
		summary += ", and " + uses.Describe(m.Device)
	}
	return errcode.Wrap(errcode.InUse, errors.New(strings.Join(slices.Insert(reasons, 0, summary), "\n")),
		"Bring another path back first; `srpinit status` shows them. "+
			"--force drains anyway, and the map's I/O then waits or fails.")
}

// obstacle says why p cannot carry I/O now. It is empty if p can.
func (p diskPath) obstacle() string {
	usable := []backend.Access{"", backend.AccessOptimized, backend.AccessNonOptimized}
	switch {
	case p.session.State != backend.Running:
		return cmp.Or(p.session.Reason, "its session is "+p.session.State)
	case p.session.Trouble != "":
		return p.session.Trouble
	case p.session.Unchecked != "":
		return "it cannot be checked: " + p.session.Unchecked
	case !slices.Contains(usable, p.Access):
		return "its ALUA state is " + string(p.Access)
	case p.Standby:
		return "it is on standby"
	}
	return p.Problem
}
