package kernel

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/volume"
)

// Multipathd returns the machine's multipath daemon.
func (b *Backend) Multipathd() multipath.Daemon { return multipath.Daemon{Root: b.driver.Root} }

// Our choices: how long multipathd gets to take in the paths of a login, and how often it is asked.
const (
	mapTime = 30 * time.Second
	mapPoll = 250 * time.Millisecond
)

// AwaitMaps gives a running multipathd time to take in the new paths, and then fits their timers to what it has done.
// It asks for no map.
func (b *Backend) AwaitMaps(ctx context.Context, attached []backend.Attachment) {
	fresh := slices.DeleteFunc(slices.Clone(attached), func(a backend.Attachment) bool {
		return a.Frontend != backend.Kernel || a.Reused
	})
	if len(fresh) == 0 || !b.Multipathd().Running(ctx) {
		return
	}
	limited, cancel := context.WithTimeout(ctx, mapTime)
	defer cancel()
	for !b.allTakenIn(limited, fresh) && limited.Err() == nil {
		ctxtime.Sleep(limited, mapPoll)
	}
	if limited.Err() != nil {
		b.log.Warn().Msg("multipathd has not added every path yet, so the others keep the timers of a single path; " +
			"`srpinit rescan` or the daemon adjusts them later")
	}
	for _, a := range fresh {
		if err := b.driver.ProtectMaps(SessionOf(a)); err != nil {
			b.log.Warn().Err(err).Msg("a read-only disk's multipath map is writable")
		}
	}
	b.Tune(ctx)
}

// allTakenIn judges the disks that some sessions have now. Another process may still have been scanning them at the
// login, and a path may leave its map again while others are awaited.
func (b *Backend) allTakenIn(ctx context.Context, fresh []backend.Attachment) bool {
	all, err := b.List(ctx)
	if err != nil {
		return false
	}
	disks := backend.Volumes(b.driver.Root, all...)
	current := slices.DeleteFunc(all, func(a backend.Attachment) bool {
		return !slices.ContainsFunc(fresh, func(f backend.Attachment) bool { return f.Name == a.Name })
	})
	taken := true
	for _, d := range backend.Volumes(b.driver.Root, current...) { // each look may tell multipathd of a path
		if len(volume.WithWWID(d, disks)) > 1 && !b.takenIn(ctx, d, disks) {
			taken = false
		}
	}
	return taken
}

// takenIn reports whether multipathd has done all that it will with a path.
func (b *Backend) takenIn(ctx context.Context, d volume.Disk, disks []volume.Disk) bool {
	if d.Down || d.Size == 0 {
		return true
	}
	if m, mapped := multipath.MapOn(d.Device); mapped {
		return m.Ready()
	}
	paths := volume.WithWWID(d, disks)
	hasMap := slices.ContainsFunc(paths, func(p volume.Disk) bool {
		_, mapped := multipath.MapOn(p.Device)
		return mapped
	})
	if !hasMap && (b.cfg.Multipath == config.MultipathOff || slices.ContainsFunc(paths, volume.Disk.Claimed)) {
		return true
	}
	_, err := b.Multipathd().Seen(ctx, []blockdev.Device{d.Device})
	return multipath.Final(err) || err == nil && (!hasMap || volume.Clash(d, disks) != nil)
}

// Tune fits the timers of the kernel's sessions to the use of their disks, and logs a failure.
func (b *Backend) Tune(ctx context.Context) {
	ctx, cancel := backend.CleanupContext(ctx)
	defer cancel()
	if err := b.driver.Tune(ctx); err != nil {
		b.log.Warn().Err(err).Msg("cannot adjust the kernel's timers to the disks' multipath state")
	}
}

// CheckMap fails if a map would give up sooner, once all its paths are lost, than a disk with one path does.
func (b *Backend) CheckMap(ctx context.Context, m multipath.Map) error {
	single := time.Duration(ibsrp.Wait(b.cfg.Kernel.Timers.For(false))) * time.Second
	queued, err := b.Multipathd().QueueTime(ctx, m)
	if err != nil {
		return errcode.Wrap(errcode.Failed, fmt.Errorf("failed paths of %s may never be reinstated: %w", m.Path, err),
			"Start multipathd, or see `multipathd show maps`.")
	}
	if queued >= single {
		return nil
	}
	return errcode.Wrap(errcode.Failed,
		fmt.Errorf("with every path lost, %s fails I/O after about %v, where a single path would wait for %v", m.Path, queued,
			single),
		"Set no_path_retry to queue in the overrides section of /etc/multipath.conf, and run `multipathd reconfigure`.")
}

// TuneAfter is like [Backend.Tune], but returns its failure, and does nothing unless changed has a kernel session.
func (b *Backend) TuneAfter(ctx context.Context, changed []backend.Attachment) []error {
	if !slices.ContainsFunc(changed, func(a backend.Attachment) bool { return a.Frontend == backend.Kernel }) {
		return nil
	}
	ctx, cancel := backend.CleanupContext(ctx)
	defer cancel()
	if err := b.driver.Tune(ctx); err != nil {
		return []error{errcode.NeedsRoot(err)}
	}
	return nil
}
