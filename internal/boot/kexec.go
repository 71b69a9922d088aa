package boot

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"time"

	"github.com/u-root/u-root/pkg/boot/kexec"
	"github.com/u-root/u-root/pkg/boot/localboot"
	"github.com/u-root/u-root/pkg/mount"
	"github.com/u-root/u-root/pkg/mount/block"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/up"
	"github.com/srpinit/srpinit/internal/volume"
	"github.com/srpinit/srpinit/internal/wire"
)

// Execute loads a kernel from the disks of steps, logs out and starts it. It returns only if that fails.
func (b *Boot) Execute(ctx context.Context, steps []up.Step) error {
	if err := b.await(ctx, func() error { return b.load(ctx, steps) }); err != nil {
		return err
	}
	ctx, cancel := errcode.WithTimeout(context.WithoutCancel(ctx), b.Config.Timeout)
	defer cancel()
	awaitUnmounts(ctx, steps)
	steps, err := b.Reconciler.Down(ctx, true, false) // nothing was written
	if err == nil {
		err = b.Reconciler.Verdict(steps)
	}
	if err != nil {
		b.Log.Warn().Err(err).Msg("a target may not have noticed the logout")
	}
	b.Log.Info().Msg("starting the kernel")
	awaitConsole()
	return kexec.Reboot()
}

// awaitUnmounts keeps a disk from being removed under a file system, which would try to abort its journal.
// u-root leaves the kernel's files for the collector to close, and they hold their mounts.
func awaitUnmounts(ctx context.Context, steps []up.Step) {
	var claims blockdev.Claims
	defer claims.Release()
	for _, s := range steps {
		for _, path := range s.Devices {
			for ctx.Err() == nil && errors.Is(claims.Add(blockdev.Device{Root: "/", Path: path}), blockdev.ErrHeld) {
				runtime.GC()
				time.Sleep(10 * time.Millisecond)
			}
		}
	}
}

func (b *Boot) load(ctx context.Context, steps []up.Step) error {
	var devices block.BlockDevices
	for _, s := range steps {
		for _, path := range s.Devices {
			for _, v := range volume.Readable(ctx, blockdev.Device{Root: "/", Path: path}) {
				if d, err := block.Device(v); err == nil {
					devices = append(devices, d)
				}
			}
		}
	}
	if err := os.MkdirAll(os.TempDir(), 0o755); err != nil {
		return err
	}
	var pool mount.Pool
	defer pool.UnmountAll(mount.MNT_DETACH) //nolint:errcheck // they are read-only
	images, err := localboot.Localboot(&b.Log, devices, &pool)
	for _, image := range images {
		failure := image.Load()
		if failure == nil {
			b.Log.Info().Msg("loaded " + wire.Printable(image.Label()))
			return nil
		}
		err = errors.Join(err, fmt.Errorf("load %.200s: %w", image.Label(), failure))
	}
	if err != nil {
		return err
	}
	err = fmt.Errorf("none of the %d file systems on the disks has a boot configuration", len(devices))
	return errcode.Wrap(errcode.NotFound, err,
		"It needs one for GRUB, syslinux or the Boot Loader Specification, on a file system whose module is in the image.")
}
