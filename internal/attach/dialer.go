package attach

import (
	"cmp"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/login"
)

// Our choices.
const (
	// headStart is how long the preferred path has to itself. Coming back on it needs no wait for old packets.
	headStart = 500 * time.Millisecond
	// refusalPause varies by half either way.
	refusalPause = 200 * time.Millisecond
)

// dialer logs in to one service, on whichever path works.
type dialer struct {
	lease *lease
	login login.Config
	// moved, if set, is called before a login on another path is used.
	moved func(active int) error

	mu       sync.Mutex
	service  Service
	claim    io.Closer
	endRound func() // makes a redial start again, with the paths as they then are
	standby  bool   // the active path is to be avoided
	failure  error  // of the last attempt
}

// snapshot returns the service as it is now.
func (d *dialer) snapshot() Service {
	d.mu.Lock()
	defer d.mu.Unlock()
	s := d.service
	s.Paths = slices.Clone(s.Paths)
	return s
}

// address returns that of the active path.
func (d *dialer) address() string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.service.Paths[d.service.Active].Address
}

func (d *dialer) dial(ctx context.Context, i int) (*login.Conn, error) {
	s := d.snapshot()
	p, cfg := s.Paths[i], d.login
	// A write that carries its data can land whenever it arrives. One whose data must be fetched dies with its key.
	cfg.MessageSize, cfg.NoImmediateData = p.MessageSize, cfg.NoImmediateData || len(s.Paths) > 1
	endpoint, err := d.lease.endpoint(p.Local)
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
	c, err := claim(ctx, initiator, target)
	if err == nil {
		d.claim = c
	}
	return err
}

// redial tries all paths at once until one works, so that a silent one holds up no other.
func (d *dialer) redial(ctx context.Context) (*login.Conn, error) {
	d.mu.Lock()
	n, was := len(d.service.Paths), d.service.Active
	preferred := was
	if d.standby {
		preferred = (was + 1) % n
	}
	round, stop := context.WithCancel(ctx)
	defer stop()
	d.endRound = stop
	d.mu.Unlock()
	conns := make([]*login.Conn, n)
	var dials sync.WaitGroup
	for i := range n {
		dials.Go(func() {
			if conns[i] = d.insist(round, i, i == preferred); conns[i] != nil {
				stop()
			}
		})
	}
	dials.Wait()
	winner := slices.IndexFunc(conns, func(c *login.Conn) bool { return c != nil })
	if winner < 0 {
		return nil, context.Cause(round)
	}
	for _, c := range conns[winner+1:] {
		if c != nil {
			_ = c.Close() // nothing was sent on it
		}
	}
	if err := d.use(winner); err != nil {
		d.setFailure(err)
		return nil, errors.Join(err, d.use(was), conns[winner].Close())
	}
	return conns[winner], nil
}

// insist returns nil only when ctx has ended. Even a refusal may be mended while I/O waits.
func (d *dialer) insist(ctx context.Context, i int, preferred bool) *login.Conn {
	pause := headStart
	if preferred {
		pause = 0
	}
	for ; ; pause = refusalPause/2 + rand.N(refusalPause) {
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil
		}
		conn, err := d.dial(ctx, i)
		if err == nil {
			return conn
		} else if ctx.Err() == nil {
			d.setFailure(err)
		}
	}
}

func (d *dialer) use(i int) error {
	d.mu.Lock()
	moved := d.service.Active != i
	d.service.Active = i
	d.mu.Unlock()
	if moved && d.moved != nil {
		return d.moved(i)
	}
	return nil
}

func (d *dialer) setFailure(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.failure = err
}

func (d *dialer) Close() error {
	err := d.lease.Close()
	if d.claim != nil {
		err = errors.Join(err, d.claim.Close())
	}
	return err
}
