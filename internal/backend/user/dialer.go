package user

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user/redial"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/login"
)

// dialer logs in to one nexus. Its redial chooses the path.
type dialer struct {
	lease  *localport.Lease
	login  login.Config
	redial *redial.Dialer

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

// dial makes one attempt to log in on path i.
func (d *dialer) dial(ctx context.Context, i int) (*login.Conn, error) {
	s := d.snapshot()
	p, cfg := s.Paths[i], d.login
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
