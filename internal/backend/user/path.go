package user

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user/trial"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
)

// errUntried is why a path is down before its first login.
var errUntried = errors.New("it has not answered yet")

// path is one of a session's paths. It logs in for its nexus.
type path struct {
	backend.Path
	s       *Session
	index   int
	key     string
	service *service
	log     zerolog.Logger
	// nexus is nil until the path has been started, and for good if a session that does not recover could not open it.
	nexus atomic.Pointer[nexus.Nexus]

	// The session's lock guards these.
	known condition
	probe chan struct{} // closed when the running probe has ended; nil if there is none
}

func (p *path) nexusConfig() nexus.Config {
	cfg := p.s.cfg
	n := nexus.Config{
		Dial: p.dial, Group: &p.service.group, Channels: cfg.Service.Channels,
		QueueDepth: p.QueueDepth, CommandTimeout: cfg.Session.CommandTimeout,
	}
	if r := cfg.Service.Recovery; p.s.options.Recover {
		n.Recovery = &nexus.Recovery{
			Limit: r.Limit, PacketLifetime: r.PacketLifetime, Keepalive: r.Keepalive, AbortTimeout: r.AbortTimeout,
			LUNReset: r.LUNReset, Notify: p.noteState, NotifyStall: func() { p.startProbe() },
			Persist: true, // one path may be down for longer than the session
		}
	}
	return n
}

// logIn makes one attempt to give the path a nexus that runs.
func (p *path) logIn(ctx context.Context) error {
	p.s.update(func() { p.known.opening = true })
	n, err := nexus.Open(ctx, p.nexusConfig())
	if err != nil {
		return err
	}
	p.nexus.Store(n)
	p.s.update(p.noteOpenedLocked)
	return nil
}

// start gives the path a nexus that is down for a reason, and logs in when it can.
func (p *path) start(start func(nexus.Config, error) *nexus.Nexus, why error) {
	p.s.update(func() { p.known.opening = false })
	n := start(p.nexusConfig(), why)
	p.s.update(func() { p.nexus.Store(n) })
}

func (p *path) logOut() error {
	n := p.nexus.Load()
	if n == nil {
		return nil
	}
	ran := p.runs()
	err := n.Close()
	if !ran {
		return nil
	}
	return err
}

func (p *path) state() (nexus.State, error) {
	n := p.nexus.Load()
	switch {
	case n != nil:
		return n.State()
	case p.s.options.Recover:
		return nexus.Paused, errUntried
	}
	return nexus.Ended, errUntried
}

func (p *path) runs() bool {
	n := p.nexus.Load()
	return n != nil && n.Link() != nil
}

// drained reads the table of drains each time, so that no login and no probe can miss one.
func (p *path) drained() bool {
	_, drained := drainOf(p.s.drains.List(), p.Path)
	return drained
}

// whileUp returns a context that also ends when the path loses its present login.
func (p *path) whileUp(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	n := p.nexus.Load()
	lose := func() {
		_, why := n.State()
		if why == nil {
			why = backend.ErrNoPath
		}
		cancel(why)
	}
	link := n.Link()
	if link == nil {
		lose()
		return ctx, func() {}
	}
	stop := context.AfterFunc(link.Context(), lose)
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// dial is the path's [nexus.DialFunc].
func (p *path) dial(ctx context.Context, further bool) (*login.Conn, error) {
	if nexus.IsExtra(ctx) {
		return p.connect(ctx, true)
	}
	conn, err := p.dialFirst(ctx, further || p.s.cfg.Login.Multichannel)
	if err == nil && p.drained() { // since the login began
		_ = conn.Close() // no command is left on it
		conn, err = nil, errDrained
	}
	if err != nil && ctx.Err() == nil {
		p.noteFailedLogin(err)
	}
	return conn, err
}

// dialFirst opens a login's first channel.
//
// A path that loses large packets takes every login. So it must pass a trial before it takes I/O from a path that
// runs. If none runs but channels keep failing, it is probed first, so that a path that works can get ahead.
func (p *path) dialFirst(ctx context.Context, further bool) (*login.Conn, error) {
	if len(p.s.runningPaths()) > 0 {
		return p.try(ctx, further)
	}
	if p.s.suspect() {
		err := p.probeOnce(ctx)
		if trial.LostLargePackets(err) && p.hasAlternative() {
			return nil, err
		}
	}
	return p.connect(ctx, further)
}

// try returns a new channel if that carries full-size packets.
func (p *path) try(ctx context.Context, further bool) (*login.Conn, error) {
	conn, err := p.connect(ctx, further)
	if err != nil {
		return nil, err
	}
	channel := trial.New(conn, p.noteSense)
	moved, err := channel.Packets(ctx)
	if err == nil && !moved.Received {
		err = channel.Read(ctx, numbersOn(p.s.Nexus(), p.key))
	}
	p.noteTrial(err)
	if err != nil {
		_ = conn.Close() // the trial's failure is the one to report
		return nil, err
	}
	return conn, nil
}

// noteSense passes on what a trial has been told.
func (p *path) noteSense(lun scsi.LUN, sense scsi.Sense) {
	if n := p.nexus.Load(); n != nil {
		n.NoteSense(lun, sense)
	}
}

// LacksMultichannel reports whether a login was refused only because it was for a further channel.
func LacksMultichannel(err error) bool {
	rej, ok := errors.AsType[*login.RejectError](err)
	return ok && rej.Reason == srp.RejectMultichannelUnsupported
}

// connect makes one attempt to log in. With further, the target keeps the other channels that have the same port IDs.
func (p *path) connect(ctx context.Context, further bool) (*login.Conn, error) {
	if p.drained() {
		return nil, errDrained
	}
	cfg := p.s.cfg.Login
	cfg.Multichannel, cfg.MessageSize = further, p.MessageSize
	// A write that carries its data can land whenever it arrives. One whose data must be fetched dies with its key.
	cfg.NoImmediateData = cfg.NoImmediateData || len(p.s.listPaths()) > 1
	dialer, err := newDialer(p.Path, p.s.ports, verbsConfig(p.s.cfg, p.Path, p.s.largestTransfer()), p.s.lease.Endpoint)
	if err != nil {
		return nil, err
	}
	if err := p.claimIDs(ctx); err != nil {
		return nil, err
	}
	// Another program may have had the kernel log in since the last attempt. The two would evict each other for ever.
	if p.Adapter != "" && !further && p.s.checkIDs != nil {
		if err := p.s.checkIDs(p.Path); err != nil {
			return nil, err
		}
	}
	return dialOn(ctx, dialer, p.Path, cfg)
}

// claimIDs claims the port IDs, unless an earlier login has.
func (p *path) claimIDs(ctx context.Context) error {
	p.s.mu.Lock()
	defer p.s.mu.Unlock()
	initiator, target, err := p.PortIDs()
	if err != nil || p.service.claim != nil {
		return err
	}
	c, err := localport.Claim(ctx, initiator, target)
	if err == nil {
		p.service.claim = c
	}
	return err
}
