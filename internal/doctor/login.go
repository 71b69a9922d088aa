package doctor

import (
	"context"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/acl"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/doctor/probe"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/volume"
)

func (v *visit) checkOwnLogin(ctx context.Context, p backend.Path) {
	wanted := v.Options.WantedLUNs(v.target)
	initiator, target, err := p.PortIDs()
	if err != nil {
		v.fail(StepLogin, fmt.Errorf("id_ext %v: %w", p.IDExt, err))
		return
	}
	if p.Adapter != "" && !v.mayTry(p) {
		return
	}
	if i := slices.IndexFunc(v.attached, func(a backend.Attachment) bool {
		return a.Initiator == initiator.String() && a.Target == target.String() || hasPathKey(a, p)
	}); i >= 0 {
		a := v.attached[i]
		v.inspected = append(v.inspected, a)
		v.checkBeside(ctx, a, p, wanted)
		return
	}
	found := v.probe(ctx, p)
	v.judgePackets(found)
	v.judgeWindows(p, found)
	if found.QueueDepth > 0 {
		v.pass(StepLogin, "id_ext %v admits initiator %v with %s", p.IDExt, initiator,
			describeDepth(p.AskedDepth, found.QueueDepth))
	}
	if found.Err != nil {
		v.fail(StepName(found.Failed), fmt.Errorf("id_ext %v: %w", p.IDExt, found.Err))
	}
	missing := backend.CheckLUNs(wanted, found.Disks, func(n uint64) uint64 { return n }, initiator.String())
	v.fail(StepLUNs, acl.ExplainNoDisk(missing, initiator, user.Origin(p)))
	v.pass(StepLUNs, "id_ext %v has disks at LUN %s", p.IDExt, list(found.Disks))
	if len(found.Others) > 0 {
		v.skip(StepLUNs, "id_ext %v has other devices at LUN %s", p.IDExt, list(found.Others))
	}
}

// checkBeside judges a path to the service of a session, with a further channel that leaves the session's alone.
func (v *visit) checkBeside(ctx context.Context, a backend.Attachment, p backend.Path, wanted []uint64) {
	inUse := a.Address == p.Address && a.Port == p.LocalPort()
	if p.Adapter != "" && v.Ports.CheckMemlock(v.User.Pinned([]backend.Path{p})) != nil { // the daemon has its own limit
		v.inspect(a, wanted)
		v.skip(StepLogin, "this process's memlock limit leaves no room for a further channel")
		return
	}
	if inUse && a.Trouble != "" {
		v.fail(StepMTU, errStalls(a))
		return
	}
	if a.State != backend.Running { // its own logins would disconnect a probe
		v.judgePackets(probe.Result{})
		v.inspect(a, wanted)
		return
	}
	found := v.probe(ctx, p)
	v.judgePackets(found)
	v.judgeWindows(p, found)
	untried := user.LacksMultichannel(found.Err) || inUse && found.Failed != probe.StepMTU
	if found.Err != nil && !untried {
		v.fail(StepName(found.Failed), fmt.Errorf("%s works at %s; at %s: %w", a.Name, a.Address, p.Address, found.Err))
	}
	v.inspect(a, wanted)
	switch {
	case found.Err != nil:
		v.skip(StepLogin, "a further channel at %s fails: %v", p.Address, found.Err)
	case !inUse:
		v.pass(StepLogin, "%s admits it too", p.Address)
	}
}

func describeDepth(asked, granted int) string {
	if asked > granted {
		return fmt.Sprintf("queue depth %d of the %d asked for", granted, asked)
	}
	return fmt.Sprint("queue depth ", granted)
}

// checkKernelLogin judges the session on a path, or with --login tries one.
// It never logs in beside a session that may have the same IDs, which would evict that.
func (v *visit) checkKernelLogin(ctx context.Context, p *kernel.Path) {
	v.kernel.Lock()
	defer v.kernel.Unlock()
	r := p.Requests[0]
	initiator, _, err := r.Identity.PortIDs(r.Target)
	sessions, unread := v.Driver.Sessions()
	v.fail(StepLogin, err)
	v.fail(StepLogin, errcode.NeedsRoot(unread))
	if v.Err() != nil {
		return
	}
	rivals := slices.DeleteFunc(sessions, func(s ibsrp.Session) bool { return !mayShareIDs(s, r) })
	switch i := slices.IndexFunc(rivals, func(s ibsrp.Session) bool { return v.serves(s, p) }); {
	case i >= 0:
		a := v.asChecked(rivals[i])
		v.inspected = append(v.inspected, a)
		if a.Trouble != "" && v.ports == nil {
			v.fail(StepMTU, errStalls(a))
		}
		v.inspect(a, p.LUNs)
	case len(rivals) > 0 && rivals[0].Ours() && rivals[0].Port == r.Port:
		v.fail(StepLogin, &ibsrp.ConflictError{Session: rivals[0]})
	case len(rivals) > 0:
		v.skip(StepLogin, "%s on %v leads to %s, and may have the same IDs", rivals[0].Name, rivals[0].Port,
			rivals[0].Destination())
		v.skip(StepLUNs, "there is no session")
	case !v.login:
		v.skip(StepLogin, "not attached on %v, and only --login tries it as initiator %v", r.Port, initiator)
		v.skip(StepLUNs, "there is no session")
	default:
		v.tryKernelLogin(ctx, p)
	}
}

// asChecked returns s as it was found at the start, unless it has come since.
func (d *doctor) asChecked(s ibsrp.Session) backend.Attachment {
	for _, a := range d.attached {
		if a.Frontend == backend.Kernel && a.Name == s.Name {
			return a
		}
	}
	return d.Kernel.Describe(s)
}

// mayShareIDs reports whether s may have r's port IDs. It goes by the GUID where sysfs hides the extension.
func mayShareIDs(s ibsrp.Session, r ibsrp.Request) bool {
	theirs := r.Identity
	theirs.GUID = s.SGID.GUID()
	ours, _, _ := r.Identity.PortIDs(r.Target) // the caller has checked the class
	guess, _, _ := theirs.PortIDs(r.Target)
	if s.IOCGUID != r.Target.IOCGUID || s.IDExt != r.Target.IDExt {
		return false
	} else if s.Initiator != "" {
		return s.Initiator == ours.String()
	}
	return s.Port == r.Port || guess == ours
}

// serves reports whether s is the path p. With one stated ID for a controller, any of its ports will do.
func (v *visit) serves(s ibsrp.Session, p *kernel.Path) bool {
	return slices.ContainsFunc(p.Requests, func(r ibsrp.Request) bool {
		return s.Port == r.Port && (v.target.Form == config.FormIOCGUID && !p.ChoosesExt || s.Serves(r))
	})
}

// tryKernelLogin logs in on a path, looks at its disks, and logs out.
func (v *visit) tryKernelLogin(ctx context.Context, p *kernel.Path) {
	a, err := v.Kernel.TryLogin(ctx, p)
	if a.Name == "" || a.Reused {
		v.fail(StepLogin, v.blameMTU(fmt.Errorf("%v: %w", p, err)))
		return
	}
	v.pass(StepLogin, "id_ext %v admits initiator %s with %s", a.IDExt, a.Initiator,
		describeDepth(p.Requests[0].Options["queue_size"], a.QueueDepth))
	var numbers []uint64
	for _, d := range a.Disks {
		numbers = append(numbers, d.Number)
	}
	v.fail(StepLUNs, v.blameMTU(err))
	if len(numbers) == 0 { // attachPath has logged out
		return
	}
	v.pass(StepLUNs, "id_ext %v has disks at LUN %s", a.IDExt, list(numbers))
	for _, disk := range backend.Volumes(v.Driver.Root, a) {
		if err := volume.Clash(disk, backend.Volumes(v.Driver.Root, a)); err != nil {
			v.fail(StepLUNs, errcode.Wrap(errcode.Failed, err, backend.AfterClash))
		}
	}
	if err := v.Kernel.EndTrial(ctx, a); err != nil {
		v.fail(StepLogin, fmt.Errorf("the login worked, but %s stays: %w", a.Name, err))
	}
}

// blameMTU suspects the MTU if a RoCE target answers discovery, whose packets are small, and then times out.
func (v *visit) blameMTU(err error) error {
	if kind := errcode.Of(err); kind == errcode.TimedOut && v.ports == nil && !v.stated() {
		return errcode.Wrap(kind, err,
			"The target answers discovery, so its link or a switch may have a smaller MTU than the local port. "+
				"Give them all the same MTU, or see the target's log.")
	}
	return err
}

// probe tries a login on p. It leaves that to the daemon if one runs, because that may have the local port.
func (d *doctor) probe(ctx context.Context, p backend.Path) probe.Result {
	if p.Adapter != "" { // any process can use an adapter, and not every daemon
		return probe.Run(ctx, d.User, p)
	}
	if found, ok := d.Daemon.Probe(ctx, p); ok {
		return found
	}
	return probe.Run(ctx, d.User, p)
}
