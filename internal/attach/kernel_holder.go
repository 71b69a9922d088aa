package attach

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
)

// kernelHolder is ib_srp.
type kernelHolder struct{ *Host }

func kernelAttachment(s ibsrp.Session, disks []ibsrp.Disk) Attachment {
	a := Attachment{
		Frontend: Kernel, Path: s.Name, Port: s.Port.String(), Address: s.Address(), IOCGUID: s.IOCGUID, IDExt: s.IDExt,
		Initiator: s.Initiator, Target: s.Target, State: s.State, QueueDepth: s.QueueDepth, Retries: s.Retries, Ours: s.Ours(), kernel: s,
		Reason: s.Reason, Channels: s.Channels,
	}
	for _, d := range disks {
		disk := Disk{Info: d.Info, Device: d.Device, Standby: d.Standby}
		if d.Offline && !s.Lost() { // a reconnect brings it back
			disk.Problem = "the kernel has taken it offline after errors"
		}
		a.Disks = append(a.Disks, disk)
	}
	return a
}

func (h *Host) kernelSessions() (attachments []Attachment, err error) {
	sessions, err := h.driver.Sessions()
	for _, s := range sessions {
		disks, _ := h.driver.Disks(s)
		attachments = append(attachments, kernelAttachment(s, disks))
	}
	return attachments, err
}

func (k kernelHolder) logout(ctx context.Context, a Attachment, force bool) error {
	err := k.driver.Logout(ctx, a.kernel, force, &k.flushes)
	if kind := errcode.Of(err); kind == errcode.TimedOut && !errors.Is(err, blockdev.ErrFlush) {
		err = errcode.Wrap(kind, err, "The kernel is still at it; `srpinit status` and dmesg show how far.")
	}
	return err
}

func (k kernelHolder) rescan(ctx context.Context, a Attachment) (Attachment, error) {
	if a.State != Running {
		return a, errors.Join(ErrNoPath, k.driver.Hasten(ctx, a.kernel))
	}
	err := k.driver.Rescan(ctx, a.kernel)
	disks, late := k.driver.AwaitDisks(ctx, a.kernel)
	failure := k.driver.Protect(a.kernel, disks)
	a.Disks = kernelAttachment(a.kernel, disks).Disks
	return a, cmp.Or(err, late, failure)
}

// tune follows any change to the kernel's sessions.
func (h *Host) tune(ctx context.Context, changed []Attachment) []error {
	if !slices.ContainsFunc(changed, func(a Attachment) bool { return a.Frontend == Kernel }) {
		return nil
	}
	ctx, cancel := tidying(ctx)
	defer cancel()
	if err := h.driver.Tune(ctx); err != nil {
		return []error{errcode.NeedsRoot(err)}
	}
	return nil
}
