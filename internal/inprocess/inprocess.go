// Package inprocess opens userspace sessions that belong to the calling process, and need no daemon.
//
// [Open] is the one way from TARGETs to such sessions. The library's Open calls it, and so do bench, demo and a
// login that serves its socket in the foreground.
package inprocess

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/localport/trace"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// Options is all that [Open] takes beside the targets and the tunables.
type Options struct {
	Resolve resolve.Options
	// Recover and Persist are as in [user.RecoveryOptions].
	Recover, Persist bool
	// Join is [backend.AttachOptions.Join].
	Join bool
	// SpareUnknown also refuses a login that may evict a kernel session whose port IDs are not known.
	// A login on an adapter always does.
	SpareUnknown bool
	// LoadModules lets it load the modules that an adapter needs.
	LoadModules bool
	// Driver shows the kernel's sessions. Its zero value stands for the running kernel.
	Driver ibsrp.Driver
	// Trace, if set, records the management datagrams.
	Trace *trace.File
	Log   zerolog.Logger
}

// Group is the sessions of one call of [Open]. It has at least one session or one failure.
type Group struct {
	Sessions []*user.Session
	// Failures says what could not be opened. It includes the Missing of each session.
	Failures []error

	ports *localport.Ports
	log   zerolog.Logger
}

// shared lets the groups of this process use one local address together, although only one socket can have its port.
var shared localport.Shared

// Open logs in to every service that the targets lead to, within cfg.Timeout. The sessions outlive ctx.
// It returns an error only if it could not try. Otherwise the caller must close the group.
func Open(ctx context.Context, targets []config.Target, cfg config.Config, o Options) (*Group, error) {
	if o.Recover {
		cfg = user.Recovering(cfg)
	}
	if o.Recover && !o.Persist {
		cfg.Service.Recovery.Limit = cfg.Service.ForegroundLimit
	}
	o.Driver.Root = cmp.Or(o.Driver.Root, "/")
	if o.Driver.Kernel == nil {
		o.Driver.Kernel = ibsrp.Linux{}
	}
	env := localport.Env{Root: o.Driver.Root, Shared: &shared, Trace: o.Trace, Log: o.Log}
	if o.LoadModules {
		env.LoadModule = o.Driver.Load
	}
	ports, err := localport.New(cfg, env)
	if err != nil {
		return nil, err
	}
	checkIDs := kernel.CheckIDs
	if o.SpareUnknown {
		checkIDs = kernel.CheckPossibleIDs
	}
	userBackend := user.New(cfg, ports, o.Log)
	userBackend.CheckIDs = func(p backend.Path) error { return checkIDs(o.Driver, p) }
	userBackend.Join = o.Join

	ctx, cancel := errcode.WithTimeout(ctx, cfg.Timeout)
	defer cancel()
	g := &Group{ports: ports, log: o.Log}
	recovery := user.RecoveryOptions{Recover: o.Recover, Persist: o.Persist, Log: o.Log}
	if o.Recover {
		recovery.Recall = recallOn(cfg, ports, userBackend.CheckIDs)
	}
	g.Sessions, g.Failures = userBackend.Login(ctx, targets, o.Resolve, recovery)
	return g, nil
}

// recallOn returns a [user.RecoveryOptions.Recall] that uses the ports as they then are.
func recallOn(
	cfg config.Config, ports *localport.Ports, checkIDs func(backend.Path) error,
) func(context.Context, *user.Session) {
	return func(ctx context.Context, s *user.Session) {
		renewed, err := ports.Renewed()
		if err != nil {
			return // the port of --via may be back for the next call
		}
		defer renewed.Close()
		b := user.New(cfg, renewed, zerolog.Nop()) // it would repeat the login's warnings
		b.CheckIDs = checkIDs
		answered, paths := b.Recall(ctx, s)
		s.AddPaths(paths)
		s.NoteAnswers(answered)
	}
}

// Close logs out without flushing, and releases the claims and the local ports.
// It logs and returns each logout that a reachable target did not confirm.
func (g *Group) Close() error {
	failures := fanout.Map(resolve.ParallelHosts, g.Sessions, g.logOut)
	return errors.Join(errors.Join(failures...), g.ports.Close())
}

func (g *Group) logOut(s *user.Session) error {
	was := s.Attachment()
	err := s.Close()
	if err == nil || was.State != backend.Running {
		return nil
	}
	g.log.Warn().Err(err).Str("address", was.Address).Msg("the target did not confirm the logout")
	return fmt.Errorf("log out of %s: %w", was.Address, err)
}
