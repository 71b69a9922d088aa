package user

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user/redial"
	"github.com/srpinit/srpinit/internal/backend/user/trial"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

// dialer logs in to one nexus. Its redial chooses the path.
type dialer struct {
	lease      *localport.Lease
	login      login.Config
	redial     *redial.Dialer
	drains     resolve.Drains
	conditions conditions
	// session is set once there is one.
	session atomic.Pointer[session.Session]

	mu    sync.Mutex
	nexus backend.Nexus // redial has the current value of Active
	claim io.Closer
}

// snapshot returns the nexus as it is now.
func (d *dialer) snapshot() backend.Nexus {
	d.mu.Lock()
	defer d.mu.Unlock()
	s := d.nexus
	s.Paths = slices.Clone(s.Paths)
	s.Active = d.redial.Active()
	return s
}

// active returns the path that was last logged in on.
func (d *dialer) active() backend.Path {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.nexus.Paths[d.redial.Active()]
}

// address returns that of the active path.
func (d *dialer) address() string { return d.active().Address }

// isDrained reads the table of drains each time, so that no login and no probe can miss one.
func (d *dialer) isDrained(i int) bool {
	_, drained := drainOf(d.drains.List(), d.snapshot().Paths[i])
	return drained
}

// redialPath makes one attempt to replace the session's channel on path i.
//
// A path that loses large packets takes every login. So if channels keep failing, it is probed first.
// That names the cause, and lets a path that works get ahead.
func (d *dialer) redialPath(ctx context.Context, i int) (*login.Conn, error) {
	p := d.snapshot().Paths[i]
	if d.conditions.suspect() {
		probe, err := d.try(ctx, i, nil, trial.Offered)
		if err == nil {
			_ = probe.Close() // no command is left on it
		}
		if err == nil || trial.LostLargePackets(err) {
			d.conditions.record(i, p, err)
		}
	}
	conn, err := d.dial(ctx, i, d.login.Multichannel)
	if err != nil && ctx.Err() == nil && !errors.Is(err, errDrained) {
		d.conditions.record(i, p, err)
	}
	return conn, err
}

// try logs in on path i as a further channel, which disturbs no other even if two addresses are one target port.
// It returns that channel if it carries full-size packets and serves disks.
func (d *dialer) try(ctx context.Context, i int, disks []session.Info, need trial.Need) (*login.Conn, error) {
	conn, err := d.dial(ctx, i, true)
	if err != nil {
		return nil, err
	}
	channel := trial.New(conn, func(lun scsi.LUN, sense scsi.Sense) { d.noteSense(i, lun, sense) })
	moved, err := channel.Packets(ctx)
	if err == nil && !moved.Received {
		err = channel.Read(ctx, d.snapshot().LUNs)
	}
	if err == nil {
		err = channel.Disks(ctx, disks, need)
	}
	if err != nil {
		_ = conn.Close() // the trial's failure is the one to report
		return nil, err
	}
	return conn, nil
}

// noteSense gives the session what a probe of path i has been told.
func (d *dialer) noteSense(i int, lun scsi.LUN, sense scsi.Sense) {
	s := d.session.Load()
	if s == nil {
		return
	}
	state, _ := s.State()
	if sense.Code == scsi.PowerOn && state == session.Running && i != d.redial.Active() {
		sense.Code = 0 // another controller has started, and the one with the session's writes still runs
	}
	s.NoteSense(lun, sense)
}

// LacksMultichannel reports whether a login was refused only because it was for a further channel.
func LacksMultichannel(err error) bool {
	rej, ok := errors.AsType[*login.RejectError](err)
	return ok && rej.Reason == srp.RejectMultichannelUnsupported
}

// dial makes one attempt to log in on path i. With further, the target keeps the session's other channels.
func (d *dialer) dial(ctx context.Context, i int, further bool) (*login.Conn, error) {
	if d.isDrained(i) {
		return nil, errDrained
	}
	s := d.snapshot()
	p, cfg := s.Paths[i], d.login
	cfg.Multichannel = further
	// A write that carries its data can land whenever it arrives. One whose data must be fetched dies with its key.
	cfg.MessageSize, cfg.NoImmediateData = p.MessageSize, cfg.NoImmediateData || len(s.Paths) > 1
	endpoint, err := d.lease.Endpoint(p.Local)
	if err != nil {
		return nil, err
	}
	if err := d.claimIDs(ctx, p); err != nil {
		return nil, err
	}
	conn, err := login.Dial(ctx, endpoint.CM(), p.Identity(), p.Entry(), cfg)
	return conn, explainLogin(p, err)
}

// claimIDs claims p's port IDs, unless an earlier login has.
func (d *dialer) claimIDs(ctx context.Context, p backend.Path) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	initiator, target, err := p.PortIDs()
	if err != nil || d.claim != nil {
		return err
	}
	c, err := localport.Claim(ctx, initiator, target)
	if err == nil {
		d.claim = c
	}
	return err
}

func (d *dialer) Close() error {
	err := d.lease.Close()
	if d.claim != nil {
		err = errors.Join(err, d.claim.Close())
	}
	return err
}
