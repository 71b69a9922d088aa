package attach

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/srpinit/srpinit/internal/blockdev"
	"github.com/srpinit/srpinit/internal/ibsrp"
)

// kernelHolder is ib_srp.
type kernelHolder struct{ *Host }

func kernelAttachment(s ibsrp.Session, disks []ibsrp.Disk) Attachment {
	a := Attachment{
		Frontend: Kernel, Path: s.Name, Port: s.Port.String(), Address: s.Address(), IOCGUID: s.IOCGUID, IDExt: s.IDExt,
		Initiator: s.Initiator, Target: s.Target, State: s.State, QueueDepth: s.QueueDepth, Retries: s.Retries, Ours: s.Ours(), kernel: s,
	}
	for _, d := range disks {
		a.Disks = append(a.Disks, Disk{Info: d.Info, Device: d.Device})
	}
	return a
}

func (k kernelHolder) logout(ctx context.Context, a Attachment, force bool) error {
	err := k.driver.Logout(ctx, a.kernel, force)
	if kind, _ := Diagnose(err); kind == TimedOut && !errors.Is(err, blockdev.ErrFlush) {
		err = Fail(kind, err, "The kernel is still at it; `srpinit status` and dmesg show how far.")
	}
	return err
}

func (k kernelHolder) rescan(ctx context.Context, a Attachment) (Attachment, error) {
	if a.State != Running {
		return a, ErrNoPath
	}
	err := k.driver.Rescan(ctx, a.kernel)
	disks, late := k.driver.AwaitDisks(ctx, a.kernel)
	disks, failure := k.protect(a.kernel, disks)
	a.Disks = kernelAttachment(a.kernel, disks).Disks
	return a, cmp.Or(err, late, failure)
}

// protect makes the disks of a read-only session so.
func (h *Host) protect(s ibsrp.Session, disks []ibsrp.Disk) ([]ibsrp.Disk, error) {
	for i, d := range disks {
		if s.ReadOnly() && !d.ReadOnly {
			if err := h.driver.Block(d.Device).Protect(); err != nil {
				return nil, err
			}
			disks[i].ReadOnly = true
		}
	}
	return disks, nil
}

// tune follows any change to the kernel's sessions.
func (h *Host) tune(ctx context.Context, changed []Attachment) []error {
	if !slices.ContainsFunc(changed, func(a Attachment) bool { return a.Frontend == Kernel }) {
		return nil
	}
	ctx, cancel := tidying(ctx)
	defer cancel()
	if err := h.driver.Tune(ctx); err != nil {
		return []error{needsRoot(err)}
	}
	return nil
}
