package attach

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/tool"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/volume"
	"github.com/srpinit/srpinit/internal/wire"
)

// shutdownPoll is our choice: how often a shutdown looks at the sessions.
const shutdownPoll = 500 * time.Millisecond

// Shutdown ends the userspace sessions while the machine shuts down, so that nothing waits for their disks for ever.
// The host's timeout limits each step, and is how long a session may be without a path.
// It leaves the sessions beneath / and /usr alone.
type Shutdown struct {
	Host *Host
	// IsRoots tells the further sessions that the root file system may need.
	IsRoots func(backend.Attachment) bool
	// Leaving is called before each logout.
	Leaving func([]backend.Attachment)
}

// Watch forces the logout of each session that stays without a path, which fails the I/O that waits for it.
// It starts the daemon if that has been stopped. It returns once goesOn is false, or ctx ends.
func (s Shutdown) Watch(ctx context.Context, goesOn func() bool) {
	var o outages
	for sessions := s.sessions(ctx); goesOn() && ctx.Err() == nil; sessions = s.sessions(ctx) {
		s.giveUp(ctx, o.lasting(s.down(ctx, sessions), s.Host.Config.Timeout))
		ctxtime.Sleep(ctx, shutdownPoll)
	}
}

// Finish unmounts what is still mounted on the sessions' disks, and logs out, in the end by force.
// A session that works and is in use has the time grace, and then as long as it is written to. The end of ctx ends
// that wait, but not the steps after it.
// The daemon of a root disk lasts until the machine is off, so such a session may stay with that.
func (s Shutdown) Finish(ctx context.Context, grace time.Duration) (failures []error) {
	f := finisher{
		steps: s, timeout: s.Host.Config.Timeout, grace: grace, daemonLasts: s.Host.Daemon.Dir.RootSupervisor() != "",
	}
	return f.run(ctx)
}

// outages has the time since which each session has been seen without a path.
type outages map[string]time.Time

// lasting notes the sessions that are down now, and returns those that have been so for limit.
func (o *outages) lasting(down []backend.Attachment, limit time.Duration) (lost []backend.Attachment) {
	still := make(outages)
	for _, a := range down {
		switch since, known := (*o)[a.Name]; {
		case !known:
			still[a.Name] = time.Now()
		case time.Since(since) < limit:
			still[a.Name] = since
		default:
			lost = append(lost, a)
		}
	}
	*o = still
	return lost
}

func (s Shutdown) giveUp(ctx context.Context, lost []backend.Attachment) {
	for _, a := range lost {
		s.Host.log.Warn().Str("path", a.Name).Msgf("the session has had no path for %v", s.Host.Config.Timeout)
	}
	s.warn(s.logOut(ctx, lost, true))
}

// sessions returns those that the shutdown may end. Without the mounts, it cannot tell them from the root's.
func (s Shutdown) sessions(ctx context.Context) []backend.Attachment {
	ctx, cancel := errcode.WithTimeout(ctx, s.Host.Config.Timeout)
	defer cancel()
	sessions, _ := s.Host.byDaemon.List(ctx) // one that cannot be listed cannot be logged out
	table, err := volume.ReadTable()
	if err != nil {
		s.warn([]error{err})
		return nil
	}
	return slices.DeleteFunc(sessions, func(a backend.Attachment) bool {
		return s.IsRoots(a) || s.underlies(a, table["/"]) || s.underlies(a, table["/usr"])
	})
}

func (s Shutdown) underlies(a backend.Attachment, device string) bool {
	return device != "" && slices.ContainsFunc(backend.Volumes(s.Host.Driver.Root, a), func(d volume.Disk) bool {
		return d.Underlies(s.Host.Driver.Block(device))
	})
}

// down returns those of sessions that have no path after a moment's wait.
func (s Shutdown) down(ctx context.Context, sessions []backend.Attachment) []backend.Attachment {
	ctx, cancel := errcode.WithTimeout(ctx, s.Host.Config.Timeout)
	defer cancel()
	settled := fanout.Map(resolve.ParallelHosts, sessions, func(a backend.Attachment) backend.Attachment {
		return s.Host.Settle(ctx, a)
	})
	return slices.DeleteFunc(settled, func(a backend.Attachment) bool { return a.State == backend.Running })
}

// unmount tries once to unmount the file systems on the disks of sessions.
// It logs the failures at paths that are not yet in refused, and adds those.
func (s Shutdown) unmount(sessions []backend.Attachment, refused map[string]bool) {
	table, _ := volume.ReadTable() // sessions has reported a failure
	for _, path := range slices.Backward(slices.Sorted(maps.Keys(table))) {
		if !slices.ContainsFunc(sessions, func(a backend.Attachment) bool { return s.underlies(a, table[path]) }) {
			continue
		}
		if err := volume.Unmount(path, false); err == nil {
			s.Host.log.Info().Str("mount", path).Msg("unmounted it")
		} else if !refused[path] {
			refused[path] = true
			s.Host.log.Warn().Str("mount", path).Msg(wire.Line("cannot unmount it yet: " + err.Error()))
		}
	}
}

// written returns a number that changes with each write to the disks of sessions. The daemon counts a socket's too,
// and the kernel those of a daemon that is too old to count. Reads are left out, as a refused logout may cause some.
func (s Shutdown) written(sessions []backend.Attachment) (sum uint64) {
	for _, a := range sessions {
		for _, d := range a.Disks {
			for _, io := range d.IO {
				sum += io.WriteBytes
			}
		}
	}
	for _, d := range backend.Volumes(s.Host.Driver.Root, sessions...) {
		sectors, _ := d.Written()
		sum += sectors
	}
	return sum
}

// sync writes out all file systems, even those that no path leads to. Nothing can interrupt sync(2), and it may wait
// for any other disk or server, so a child makes it.
func (s Shutdown) sync(ctx context.Context) {
	if _, err := tool.Run(ctx, s.Host.Driver.Root, "sync"); err != nil {
		s.Host.log.Warn().Msg(wire.Line("cannot write the file systems out: " + err.Error()))
	}
}

func (s Shutdown) logOut(ctx context.Context, sessions []backend.Attachment, force bool) (failures []error) {
	if len(sessions) == 0 {
		return nil
	}
	ctx, cancel := errcode.WithTimeout(ctx, s.Host.Config.Timeout)
	defer cancel()
	s.Leaving(sessions)
	removed, failures := s.Host.Logout(ctx, sessions, force)
	for _, a := range removed {
		if force {
			s.Host.log.Warn().Str("path", a.Name).Msg("logged out by force; what was not yet written is lost")
		} else {
			s.Host.log.Info().Str("path", a.Name).Msg("logged out")
		}
	}
	return failures
}

func (s Shutdown) warn(failures []error) {
	for _, err := range failures {
		s.Host.log.Warn().Msg(wire.Line(err.Error()))
	}
}
