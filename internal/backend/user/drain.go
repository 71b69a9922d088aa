package user

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user/trial"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

// errDrained is why a path is not used.
var errDrained = errors.New("its port is drained")

// quietTime is our choice: how long a drain holds I/O back for the commands in flight.
const quietTime = 5 * time.Second

// drainOf returns the drain that keeps p out of use.
func drainOf(drains resolve.DrainTable, p backend.Path) (resolve.Drain, bool) {
	return drains.Covers(p.Local.String(), p.Address)
}

// CanDrain fails unless the session could do without the selected paths. It changes nothing.
// disks is those that another path must serve.
func (s *Session) CanDrain(ctx context.Context, selects func(backend.Path) bool, disks []session.Info) error {
	n := s.Nexus()
	state, why := s.State()
	switch {
	case !slices.ContainsFunc(n.Paths, selects):
		return nil
	case state != session.Running:
		return errNoOtherPath(fmt.Errorf("the session is %v: %w", state, why))
	case !selects(n.Paths[n.Active]) && s.dialer.conditions.of(n.Active).lossy == nil:
		return nil
	}
	_, conn, err := s.findSpare(ctx, selects, disks)
	if err != nil {
		return err
	}
	_ = conn.Close() // no command is left on it
	return nil
}

// ApplyDrains moves the session off a drained path, to one that has just shown that it serves disks.
// If there is none, it fails and changes nothing. With force it leaves the path all the same, and I/O waits.
func (s *Session) ApplyDrains(ctx context.Context, disks []session.Info, force bool) error {
	defer s.dialer.distrustDrained()
	if !s.dialer.isDrained(s.dialer.redial.Active()) {
		s.CheckPaths(ctx) // a drain may have ended
		return nil
	}
	err := s.moveToSpare(ctx, disks, errDrained)
	if err == nil || !force {
		return err
	}
	quiet, cancel := errcode.WithTimeout(ctx, quietTime)
	defer cancel()
	s.Leave(quiet, errDrained)
	return nil
}

// distrustDrained keeps the drained paths from counting as spares until they have answered again.
func (d *dialer) distrustDrained() {
	n := d.snapshot()
	for i := range n.Paths {
		if i != n.Active && d.isDrained(i) {
			d.conditions.distrust(i)
		}
	}
}

// LeaveStandby moves the session to a path on which all the disks are ready, and reports whether there was one.
// I/O does that by itself, but an idle session would stay on a port that has gone on standby.
func (s *Session) LeaveStandby(ctx context.Context, disks []session.Info) bool {
	return s.moveToSpare(ctx, disks, session.ErrStandby) == nil
}

func (s *Session) moveToSpare(ctx context.Context, disks []session.Info, why error) error {
	if state, why := s.State(); state != session.Running {
		return errNoOtherPath(fmt.Errorf("the session is %v: %w", state, why))
	}
	from := s.dialer.address()
	i, conn, err := s.findSpare(ctx, func(backend.Path) bool { return false }, disks)
	if err != nil {
		return err
	}
	quiet, cancel := errcode.WithTimeout(ctx, quietTime)
	defer cancel()
	err = s.dialer.redial.Switch(i, func(commit func() error) error { return s.Move(quiet, conn, commit) })
	if err != nil {
		_ = conn.Close() // no command is left on it
		return errcode.Wrap(errcode.InUse, fmt.Errorf("move from %s: %w", from, err),
			"Try again once `srpinit status` shows that the session works.")
	}
	s.log.Info().Str("address", s.dialer.address()).Str("from", from).Str("because", why.Error()).
		Msg("moved to another path")
	if s.resumed != nil {
		s.resumed()
	}
	return nil
}

// findSpare tries all paths at once, but the one in use and those to avoid. It returns the first that serves disks,
// with a further channel on it.
func (s *Session) findSpare(
	ctx context.Context, avoid func(backend.Path) bool, disks []session.Info,
) (path int, conn *login.Conn, err error) {
	round, stop := context.WithCancel(ctx)
	defer stop()
	n := s.Nexus()
	conns := make([]*login.Conn, len(n.Paths))
	failures := make([]error, len(n.Paths))
	var trials sync.WaitGroup
	for i, p := range n.Paths {
		if i == n.Active || avoid(p) {
			continue
		}
		trials.Go(func() {
			conns[i], failures[i] = s.dialer.try(round, i, disks, trial.Ready)
			if conns[i] != nil {
				stop()
			}
		})
	}
	trials.Wait()
	path = slices.IndexFunc(conns, func(c *login.Conn) bool { return c != nil })
	if path < 0 {
		return 0, nil, errNoOtherPath(describeFailures(n.Paths, failures))
	}
	for _, c := range conns[path+1:] {
		if c != nil {
			_ = c.Close() // no command is left on it
		}
	}
	s.dialer.conditions.record(path, n.Paths[path], nil)
	return path, conns[path], nil
}

// describeFailures joins the failures of paths in one line.
func describeFailures(paths []backend.Path, failures []error) error {
	var parts []string
	for i, err := range failures {
		if err != nil {
			parts = append(parts, fmt.Sprintf("%s: %v", paths[i].Address, err))
		}
	}
	if len(parts) == 0 {
		return errors.New("the session has none to spare")
	}
	return errors.New(strings.Join(parts, "; "))
}

func errNoOtherPath(cause error) error {
	return errcode.Wrap(errcode.InUse, fmt.Errorf("no other path works: %w", cause),
		"Repair another path, or log in to another address of the target first.")
}
