package attach

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/reservation"
)

// ParseDisk turns the name of one disk into a name for [Host.Find], and the LUNs that it may have there.
// luns is those that a flag has named. The name may have the form NAME/LUN, or be a device's without its directory.
func (h *Host) ParseDisk(what string, luns []uint64) (string, []uint64, error) {
	what = strings.TrimSpace(what)
	if _, configured := h.Config.Entry(what); configured || h.localMatcher(what) != nil {
		return what, luns, nil
	}
	for _, dir := range []string{"/dev/", "/dev/mapper/", "/dev/disk/by-id/"} {
		if info, err := os.Stat(filepath.Join(h.Driver.Root, dir, what)); err == nil && !info.IsDir() {
			return dir + what, luns, nil
		}
	}
	parts := diskName.FindStringSubmatch(what)
	if parts == nil {
		return what, luns, nil
	}
	lun, err := strconv.ParseUint(parts[2], 10, 64)
	if err != nil || len(luns) > 0 {
		return "", nil, errcode.Wrap(errcode.BadInput, fmt.Errorf("%.200s needs exactly one valid LUN", what), "")
	}
	return parts[1], []uint64{lun}, nil
}

// OneDisk returns the sessions that have the one disk which what and luns name, each with only that disk.
// chosen is the sessions that what names, and all has their other paths.
func (h *Host) OneDisk(chosen, all []backend.Attachment, what string, luns []uint64) ([]backend.Attachment, error) {
	var disks [][]backend.Attachment
	for _, a := range chosen {
		for _, d := range h.disksNamed(a, strings.TrimSpace(what)) {
			seen := slices.ContainsFunc(slices.Concat(disks...), func(path backend.Attachment) bool {
				return path.Name == a.Name && path.Disks[0].Number == d.Number
			})
			if seen || len(luns) > 0 && !slices.Contains(luns, d.Number) {
				continue
			}
			paths := []backend.Attachment{withOnly(a, d)}
			if a.Frontend == backend.Kernel {
				paths = h.Kernel.PathsOf(a, d, all)
			}
			if len(paths) > 0 { // or it has just gone
				disks = append(disks, paths)
			}
		}
	}
	switch len(disks) {
	case 0:
		err := fmt.Errorf("%.200s has no such disk", what)
		return nil, errcode.Wrap(errcode.NotFound, err, "`srpinit status` shows the LUNs.")
	case 1:
		return disks[0], nil
	}
	err := fmt.Errorf("%.200s names %d disks", what, len(disks))
	return nil, errcode.Wrap(errcode.BadInput, err, "Name one device, or choose one LUN with --lun.")
}

func withOnly(a backend.Attachment, d backend.Disk) backend.Attachment {
	a.Disks = []backend.Disk{d}
	return a
}

// disksNamed returns those of a's disks that a device or a WWID names, and all of them for any other name.
func (h *Host) disksNamed(a backend.Attachment, what string) []backend.Disk {
	matches := h.localMatcher(what)
	named := slices.DeleteFunc(slices.Clone(a.Disks), func(d backend.Disk) bool {
		if matches == nil {
			return !hasDisk(withOnly(a, d), what)
		}
		ok, _ := matches(withOnly(a, d))
		return !ok
	})
	if len(named) == 0 {
		return a.Disks
	}
	return named
}

// Reservation runs a request on a disk from [Host.OneDisk].
func (h *Host) Reservation(
	ctx context.Context, paths []backend.Attachment, r reservation.Request,
) (reservation.Status, error) {
	if paths[0].Frontend != backend.Kernel {
		return h.Daemon.Reservation(ctx, paths[0].Name, paths[0].Disks[0], r)
	}
	return h.Kernel.Reservation(ctx, reservation.StoreIn(string(h.Daemon.Dir)), paths, r)
}
