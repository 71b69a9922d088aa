package attach

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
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
	var downSince map[string]time.Time
	for sessions := s.sessions(ctx); goesOn() && ctx.Err() == nil; sessions = s.sessions(ctx) {
		stillDown := make(map[string]time.Time)
		var lost []backend.Attachment
		for _, a := range s.down(ctx, sessions) {
			switch since, known := downSince[a.Name]; {
			case !known:
				stillDown[a.Name] = time.Now()
			case time.Since(since) < s.Host.Config.Timeout:
				stillDown[a.Name] = since
			default:
				lost = append(lost, a)
			}
		}
		downSince = stillDown
		for _, a := range lost {
			s.Host.log.Warn().Str("path", a.Name).Msgf("the session has had no path for %v", s.Host.Config.Timeout)
		}
		s.warn(s.logOut(ctx, lost, true))
		ctxtime.Sleep(ctx, shutdownPoll)
	}
}

// Finish unmounts what is still mounted on the sessions' disks, and logs out, in the end by force.
// The daemon of a root disk lasts until the machine is off, so a session that works and is in use may stay with that.
func (s Shutdown) Finish(ctx context.Context) (failures []error) {
	began := time.Now()
	for len(s.down(ctx, s.sessions(ctx))) > 0 && time.Since(began) < s.Host.Config.Timeout && ctx.Err() == nil {
		ctxtime.Sleep(ctx, shutdownPoll)
	}
	if s.Host.Daemon.Dir.RootSupervisor() != "" {
		s.warn(s.logOut(ctx, s.sessions(ctx), false))
		return s.logOut(ctx, s.down(ctx, s.sessions(ctx)), true)
	}
	sessions := s.sessions(ctx)
	var unmounting sync.WaitGroup
	defer unmounting.Wait() // the forced logout ends an unmount that waits for a disk
	limited, unmounted := context.WithTimeout(ctx, s.Host.Config.Timeout)
	unmounting.Go(func() {
		defer unmounted()
		s.unmount(sessions)
	})
	<-limited.Done()
	s.warn(s.logOut(ctx, sessions, false))
	return s.logOut(ctx, s.sessions(ctx), true)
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

// unmount unmounts the file systems on the disks of sessions. It writes out those that are busy.
func (s Shutdown) unmount(sessions []backend.Attachment) {
	table, _ := volume.ReadTable() // sessions has reported a failure
	for _, path := range slices.Backward(slices.Sorted(maps.Keys(table))) {
		if !slices.ContainsFunc(sessions, func(a backend.Attachment) bool { return s.underlies(a, table[path]) }) {
			continue
		}
		if err := volume.Unmount(path, false); err != nil {
			err = errors.Join(err, volume.Sync(path))
			s.Host.log.Warn().Str("mount", path).Msg(wire.Line("cannot unmount it: " + err.Error()))
		} else {
			s.Host.log.Info().Str("mount", path).Msg("unmounted it")
		}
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
