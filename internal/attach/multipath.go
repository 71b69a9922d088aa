package attach

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/volume"
)

// Volumes returns the disks of a that have devices.
func (h *Host) Volumes(a Attachment) (disks []volume.Disk) {
	for _, d := range a.Disks {
		if d.Device == "" {
			continue
		}
		disks = append(disks, volume.Disk{
			Device: h.driver.Block(d.Device), WWID: d.WWID, LUN: d.Number, Size: d.Size, BlockSize: d.BlockSize,
			Controller: fmt.Sprint(a.IOCGUID, a.IDExt), Kernel: a.Frontend == Kernel, Standby: d.Standby,
			ReadOnly: d.ReadOnly, Down: a.State != Running || d.Problem != "", Lost: d.Problem != "",
		})
	}
	return disks
}

func (h *Host) volumesOf(attachments []Attachment) (disks []volume.Disk) {
	for _, a := range attachments {
		disks = append(disks, h.Volumes(a)...)
	}
	return disks
}

// Multipathd returns the machine's.
func (h *Host) Multipathd() multipath.Daemon { return multipath.Daemon{Root: h.driver.Root} }

// AfterClash is the next step when different LUNs have one WWID.
const AfterClash = "Give each LUN a serial number of its own on the target, and log in again. " +
	"If it is one LUN that has been resized, run `srpinit rescan`."

// Our choices: how long multipathd gets to take in the paths of a login, and how often it is asked.
const (
	mapTime = 30 * time.Second
	mapPoll = 250 * time.Millisecond
)

// AwaitMaps gives a running multipathd time to take in the new paths, and then fits their timers to what it has done.
// It asks for no map.
func (h *Host) AwaitMaps(ctx context.Context, attached []Attachment) {
	fresh := filter(attached, func(a Attachment) bool { return a.Frontend == Kernel && !a.Reused })
	if len(fresh) == 0 || !h.Multipathd().Running(ctx) {
		return
	}
	limited, cancel := context.WithTimeout(ctx, mapTime)
	defer cancel()
	all, _ := h.kernelSessions() // only to count paths
	disks := h.volumesOf(all)
	for _, d := range h.volumesOf(fresh) {
		for len(volume.WithWWID(d, disks)) > 1 && !h.takenIn(limited, d, disks) && limited.Err() == nil {
			sleep(limited, mapPoll)
		}
	}
	if limited.Err() != nil {
		h.log.Warn().Msg("multipathd has not taken in every path yet, so those keep the timers of a single path; " +
			"`srpinit rescan` or a daemon fits them later")
	}
	h.Tune(ctx)
}

// takenIn reports whether multipathd has done all that it will with a path.
func (h *Host) takenIn(ctx context.Context, d volume.Disk, disks []volume.Disk) bool {
	if _, mapped := multipath.MapOn(d.Device); mapped || d.Down || d.Size == 0 {
		return true
	}
	paths := volume.WithWWID(d, disks)
	hasMap := slices.ContainsFunc(paths, func(p volume.Disk) bool {
		_, mapped := multipath.MapOn(p.Device)
		return mapped
	})
	if !hasMap && (h.cfg.Multipath == config.MultipathOff || slices.ContainsFunc(paths, volume.Disk.Claimed)) {
		return true
	}
	_, err := h.Multipathd().Seen(ctx, []blockdev.Device{d.Device})
	return multipath.Final(err) || err == nil && (!hasMap || volume.Clash(d, disks) != nil)
}

func sleep(ctx context.Context, pause time.Duration) {
	select {
	case <-time.After(pause):
	case <-ctx.Done():
	}
}

// Tune fits the timers of the kernel's sessions to the use of their disks, and logs a failure.
func (h *Host) Tune(ctx context.Context) {
	ctx, cancel := tidying(ctx)
	defer cancel()
	if err := h.driver.Tune(ctx); err != nil {
		h.log.Warn().Err(err).Msg("the timers may not fit the disks")
	}
}

// CheckMap fails if a map would give up sooner, once all its paths are lost, than a disk with one path does.
func (h *Host) CheckMap(ctx context.Context, m multipath.Map) error {
	single := time.Duration(ibsrp.Wait(h.cfg.Kernel.Timers.For(false))) * time.Second
	queued, err := h.Multipathd().QueueTime(ctx, m)
	if err != nil {
		return errcode.Wrap(errcode.Failed, fmt.Errorf("nothing may bring the paths of %s back: %w", m.Path, err),
			"Start multipathd, or see `multipathd show maps`.")
	}
	if queued >= single {
		return nil
	}
	return errcode.Wrap(errcode.Failed,
		fmt.Errorf("with every path lost, %s fails I/O after about %v, where a single path would wait for %v", m.Path, queued, single),
		"Set no_path_retry to queue in the overrides section of /etc/multipath.conf, and run `multipathd reconfigure`.")
}
