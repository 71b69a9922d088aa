package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/cryptsetup"
	"github.com/srpinit/srpinit/internal/linux/devmapper"
	"github.com/srpinit/srpinit/internal/linux/lvm"
	"github.com/srpinit/srpinit/internal/linux/tool"
)

// Idle reports whether nothing uses some devices but layers that are idle themselves.
// It waits for a program that only looks at one.
func Idle(ctx context.Context, devices ...blockdev.Device) bool {
	claimed := func(d blockdev.Device) bool { return devmapper.Claimed(d) }
	inUse := func(d blockdev.Device) bool { return devmapper.InUse(d) }
	return !slices.ContainsFunc(devices, claimed) &&
		!blockdev.StaysOpen(ctx, func() bool { return slices.ContainsFunc(devices, inUse) })
}

// Release deactivates and closes the layers on some devices from the top down, and a device that is a layer itself.
// It stops at one that is open, which the kernel would not give up.
func Release(ctx context.Context, devices ...blockdev.Device) error {
	var stack []blockdev.Device
	for _, d := range devices {
		stack = append(stack, d.Stack()...)
	}
	online := lvm.OnlineOn(stack)
	for left := devmapper.On(devices...); len(left) > 0; left = existing(left) {
		tops := slices.DeleteFunc(slices.Clone(left), func(l devmapper.Layer) bool {
			return !l.IsTop() || l.IsSnapshot() && l.HasOrigin() // without its snapshot, an origin would outdate that
		})
		stuck := func() bool { return len(existing(left)) == len(left) }
		err := releaseTops(ctx, tops)
		if stuck() && isRefusal(err) { // lvm cannot read a disk that fails, and systemd needs no cryptsetup
			for _, l := range tops {
				_ = l.Remove() // the program's failure says more
			}
		}
		if stuck() {
			return cmp.Or(err, explainStay(left))
		}
	}
	online.Forget()
	return nil
}

// isRefusal reports whether a program is missing, or has ended without doing its work.
func isRefusal(err error) bool {
	_, missing := errors.AsType[tool.MissingError](err)
	_, failed := errors.AsType[*tool.ExitError](err)
	return missing || failed
}

func explainStay(left []devmapper.Layer) error {
	if i := slices.IndexFunc(left, devmapper.Layer.IsSnapshot); i >= 0 {
		return fmt.Errorf("%v stays active, as it is a snapshot of a volume on another disk", left[i])
	}
	return fmt.Errorf("%v stays active", left[len(left)-1])
}

func existing(layers []devmapper.Layer) []devmapper.Layer {
	return slices.DeleteFunc(slices.Clone(layers), func(l devmapper.Layer) bool { return !l.Exists() })
}

// releaseTops releases layers on which no other lies. It goes on after a failure.
func releaseTops(ctx context.Context, tops []devmapper.Layer) (err error) {
	groups := make(map[string][]devmapper.Layer)
	for _, l := range tops {
		switch {
		case l.Lacks(devmapper.Gone), l.IsPart(), l.IsSnapshot(): // it is what a disk or a volume has left behind
			err = cmp.Or(err, l.Remove())
		case l.IsContainer():
			err = cmp.Or(err, cryptsetup.Close(ctx, l.Device.Root, l.Name))
		default:
			groups[l.GroupID()] = append(groups[l.GroupID()], l)
		}
	}
	for _, volumes := range groups {
		err = cmp.Or(err, deactivate(ctx, volumes))
	}
	return err
}

// deactivate deactivates volumes of one group. lvm sees only the devices that the group's active volumes lie on.
func deactivate(ctx context.Context, volumes []devmapper.Layer) error {
	id := volumes[0].GroupID()
	var scope lvm.Scope
	for _, l := range devmapper.All(volumes[0].Device.Root) {
		if l.GroupID() != id {
			continue
		}
		for _, d := range l.Lower() {
			if lower, _ := devmapper.At(d); lower.GroupID() != id && !slices.Contains(scope, d) {
				scope = append(scope, d)
			}
		}
	}
	var names []string
	for _, l := range volumes {
		group, volume, _ := devmapper.SplitName(l.Name)
		names = append(names, group+"/"+volume)
	}
	if len(scope) == 0 {
		return fmt.Errorf("%v lies on no device", volumes[0])
	}
	return scope.Deactivate(ctx, names...)
}

// Severed returns those of the layers that d is or lies on which have outlived a disk, provided that d has.
// Only an NBD device stays when its disk goes, so attached must tell those that still have one.
func Severed(d blockdev.Device, attached func(path string) bool) []devmapper.Layer {
	lost := func(d blockdev.Device) bool {
		foundation := d.Foundation()
		disk := foundation[len(foundation)-1].Path
		return devmapper.Gone(d) || strings.HasPrefix(disk, "/dev/nbd") && !attached(disk)
	}
	if top, isLayer := devmapper.At(d); !isLayer || !top.Lacks(lost) {
		return nil
	}
	return slices.DeleteFunc(devmapper.Beneath(d), func(l devmapper.Layer) bool { return !l.Lacks(lost) })
}

// ErrLostDisk says that a layer has outlived a disk beneath it.
var ErrLostDisk = errors.New("has lost its disk")

// Discard removes layers that will never work, and those on them. It fails if one is in use.
func Discard(ctx context.Context, layers []devmapper.Layer) error {
	for _, l := range existing(layers) {
		if !Idle(ctx, l.Device) {
			return fmt.Errorf("%v %w, but %w", l, ErrLostDisk, l.Device.Held())
		}
		if err := removeFromTop(l); err != nil {
			return err
		}
	}
	return nil
}

func removeFromTop(l devmapper.Layer) error {
	if !l.Exists() {
		return nil
	}
	for _, upper := range devmapper.Holding(l.Device) {
		if err := removeFromTop(upper); err != nil {
			return err
		}
	}
	return l.Remove()
}
