package attach

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"sync"

	"github.com/srpinit/srpinit/internal/backend/user/redial"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/login"
)

// dialer logs in to one service. Its redial chooses the path.
type dialer struct {
	lease  *localport.Lease
	login  login.Config
	redial *redial.Dialer

	mu      sync.Mutex
	service Service // redial has the current value of Active
	claim   io.Closer
}

// snapshot returns the service as it is now.
func (d *dialer) snapshot() Service {
	d.mu.Lock()
	defer d.mu.Unlock()
	s := d.service
	s.Paths = slices.Clone(s.Paths)
	s.Active = d.redial.Active()
	return s
}

// active returns the path that was last logged in on.
func (d *dialer) active() Path {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.service.Paths[d.redial.Active()]
}

// address returns that of the active path.
func (d *dialer) address() string { return d.active().Address }

func (d *dialer) dial(ctx context.Context, i int) (*login.Conn, error) {
	s := d.snapshot()
	p, cfg := s.Paths[i], d.login
	// A write that carries its data can land whenever it arrives. One whose data must be fetched dies with its key.
	cfg.MessageSize, cfg.NoImmediateData = p.MessageSize, cfg.NoImmediateData || len(s.Paths) > 1
	endpoint, err := d.lease.Endpoint(p.Local)
	if err = cmp.Or(err, d.stake(ctx, p)); err != nil {
		return nil, err
	}
	conn, err := login.Dial(ctx, endpoint.CM(), p.identity(), p.entry(), cfg)
	return conn, p.explain(err)
}

func (d *dialer) stake(ctx context.Context, p Path) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	initiator, target, err := p.identity().PortIDs(p.entry())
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
