package doctor

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/doctor/probe"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/bytesize"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad/umad"
)

// userVerbs says what userspace sessions would find on the adapters. It never fails, as the kernel needs none of that.
func (d *doctor) userVerbs(c *Checkup) {
	if !d.Ports.HasVerbsDevices() {
		c.skip(StepModules, "%s is not loaded; a login as root will load it", localport.VerbsModule)
	} else {
		c.pass(StepModules, "%s is loaded", localport.VerbsModule)
		for _, a := range d.Ports.Allowed() {
			if files, err := d.Ports.VerbsDevices(&a); err != nil {
				c.skip(StepDevices, "%v", err)
			} else {
				c.pass(StepDevices, "%s has %s", a.Device, strings.Join(files, " and "))
			}
		}
	}
	cfg := d.Config
	need := d.User.Pinned([]backend.Path{{
		Adapter: "any", QueueDepth: cfg.Session.QueueDepth, MessageSize: cfg.Login.MessageSize,
	}})
	note := c.pass
	if d.Ports.CheckMemlock(need) != nil {
		note = c.skip
	}
	note(StepMemlock, "each path pins up to %s, and %s", bytesize.Format(need), describeMemlock())
}

func describeMemlock() string {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) // it fails only for a bad argument
	if verbs.CheckMemlock(1<<62) == nil {
		return "no limit applies"
	}
	return "the limit is " + bytesize.Format(int64(limit.Cur))
}

// checkVerbsModules loads the modules only with --login.
func (v *visit) checkVerbsModules(ctx context.Context) {
	if v.login {
		v.Ports.LoadVerbs(ctx)
	}
	v.module(&v.Checkup, localport.VerbsModule, localport.VerbsClass, "")
}

// checkVerbs checks the devices of the planned paths on adapters, and the memlock limit for those that no session has.
func (v *visit) checkVerbs(context.Context) {
	if !slices.ContainsFunc(v.paths, func(p backend.Path) bool { return p.Adapter != "" }) {
		return
	}
	for _, a := range v.Ports.Adapters() {
		if !v.awaitsModule() && slices.ContainsFunc(v.paths, func(p backend.Path) bool { return p.Adapter == a.String() }) {
			files, err := v.Ports.VerbsDevices(&a)
			v.fail(StepDevices, err)
			v.pass(StepDevices, "%s has %s", a.Device, strings.Join(files, " and "))
		}
	}
	need := v.User.Pinned(slices.DeleteFunc(slices.Clone(v.paths), func(p backend.Path) bool {
		return slices.ContainsFunc(v.attached, func(a backend.Attachment) bool { return hasPathKey(a, p) })
	}))
	if need > 0 {
		v.fail(StepMemlock, v.Ports.CheckMemlock(need))
		v.pass(StepMemlock, "a login pins up to %s, and %s", bytesize.Format(need), describeMemlock())
	}
}

func hasPathKey(a backend.Attachment, p backend.Path) bool {
	return len(a.Paths) > 0 && slices.Contains(a.Keys(), p.Key())
}

// awaitsModule reports whether the adapters cannot be tried yet, although this user's login would load what they need.
func (v *visit) awaitsModule() bool {
	return !v.Ports.HasVerbsDevices() && !v.login && unix.Geteuid() == 0
}

// judgeWindows says how a probe's channel on an adapter has kept the target from other memory.
func (v *visit) judgeWindows(p backend.Path, found probe.Result) {
	switch {
	case p.Adapter == "" || found.QueueDepth == 0:
	case found.Windows:
		v.pass(StepWindows, "%s gives each command a memory window", p.Adapter)
	case v.Config.Verbs.NoWindows:
		v.skip(StepWindows, "verbs.windows is false, so the target can reach all buffers of its channel")
	default:
		v.skip(StepWindows, "%s has no memory windows, so the target can reach all buffers of its channel", p.Adapter)
	}
}

// lacksUmad reports whether a port is active, and this user cannot send management datagrams from it.
func lacksUmad(p ioc.Port) bool {
	return errors.Is(p.Err, fs.ErrPermission) || errors.Is(p.Err, umad.ErrNoDevice)
}

// keepReachable leaves out the silent paths if another answers, as a login does when it cannot ask the subnet manager.
func (v *visit) keepReachable(ctx context.Context) {
	if len(v.paths) < 2 || v.Options.RequireAll {
		return
	}
	silent := fanout.Map(resolve.ParallelHosts, v.paths, func(p backend.Path) bool {
		conn, _, err := v.User.DialBeside(ctx, p)
		if err == nil {
			_ = conn.Close() // the answer is all that counts
		}
		return err != nil && errcode.Of(err) == errcode.TimedOut
	})
	if !slices.Contains(silent, false) {
		return
	}
	var reachable []backend.Path
	for i, p := range v.paths {
		if silent[i] {
			v.skip(StepPath, "%s does not reach %s", p.Adapter, p.Address)
		} else {
			reachable = append(reachable, p)
		}
	}
	v.paths = reachable
}

// mayTry reports whether a path on an adapter can have a trial login. If not, it notes why.
func (v *visit) mayTry(p backend.Path) bool {
	v.fail(StepLogin, v.User.CheckIDs(p))
	if v.awaitsModule() {
		v.skip(StepLogin, "only --login loads %s, and tries the adapter", localport.VerbsModule)
	}
	return v.Err() == nil && !v.awaitsModule()
}
