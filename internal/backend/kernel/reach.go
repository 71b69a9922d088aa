package kernel

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/sa"
)

// Our choices: each allows for a few lost datagrams, and together they keep a status short.
const (
	pathQueryTime = 1500 * time.Millisecond
	pingTime      = 3500 * time.Millisecond
	pingRounds    = 3
)

// CheckPaths marks the kernel's sessions whose targets cannot be reached. ib_srp has no keepalive, so an idle session
// stays running without a cable. Only management datagrams and pings are sent: a command that times out can take a disk
// offline.
func (b *Backend) CheckPaths(ctx context.Context, attachments []backend.Attachment) []backend.Attachment {
	return fanout.Map(resolve.ParallelHosts, attachments, func(a backend.Attachment) backend.Attachment {
		if a.Frontend != backend.Kernel || a.State != backend.Running {
			return a
		}
		check := b.checkRoCEPath
		if SessionOf(a).DGID != (mad.GID{}) {
			check = b.checkIBPath
		} else if SessionOf(a).Pinged() {
			check = b.checkIWARPPath
		}
		broken, err := check(ctx, SessionOf(a))
		if err != nil {
			a.Unchecked = err.Error()
		} else if broken != "" {
			a.State, a.Reason = ibsrp.Unreachable, broken
			a.DownSince = b.driver.NotedDown(SessionOf(a))
		}
		return a
	})
}

// checkIBPath says what is broken, if anything is. An error means that it cannot tell.
func (b *Backend) checkIBPath(ctx context.Context, s ibsrp.Session) (broken string, err error) {
	port := b.openFabricPort(ctx, s.Port)
	if port.Err != nil {
		return "", port.Err
	}
	lid, discovered := s.AtLogin()
	target := mad.Addr{LID: lid, GID: s.DGID, PKey: s.PKey}
	limited, cancel := context.WithTimeout(ctx, pathQueryTime)
	defer cancel()
	path, err := b.resolver.PathRecord(limited, port, target)
	switch {
	case errors.Is(err, sa.ErrNoRecords):
		return "the subnet manager has no path to the target's port", nil
	case err == nil && !discovered: // it need not answer device management
		return "", nil
	case err == nil:
		target, broken = path.Addr(), "the target's port does not answer"
	case lid == 0:
		return "", ibsrp.ErrNoSM
	default: // a live session needs no subnet manager
		broken = "neither the subnet manager nor the target's port answers"
	}

	limited, cancel = context.WithTimeout(ctx, pingTime)
	defer cancel()
	_, err = port.MADs.Do(limited, target, mad.Message{
		Class: ib.ClassDM, Version: ib.VersionDM, Method: ib.MethodGet, Attribute: ib.AttrIOUnitInfo,
	})
	if silent(err) {
		return broken, context.Cause(ctx)
	}
	if _, refused := errors.AsType[*mad.StatusError](err); refused { // that is an answer too
		return "", nil
	}
	return "", err
}

// checkRoCEPath is checkIBPath for RDMA CM, where only a target that was discovered is known to answer.
func (b *Backend) checkRoCEPath(ctx context.Context, s ibsrp.Session) (broken string, err error) {
	dest, err := netip.ParseAddrPort(s.Address())
	if _, discovered := s.AtLogin(); err != nil || !discovered {
		return "", nil
	}
	l, err := b.linkOf(ctx, s.Port, s.Source(), dest.Addr())
	if err != nil {
		return "", err
	}
	limited, cancel := context.WithTimeout(ctx, pingTime)
	defer cancel()
	err = b.resolver.DiscoverOn(limited, l).Err
	if kind := errcode.Of(err); silent(err) || kind == errcode.TimedOut {
		return "the target does not answer", context.Cause(ctx)
	}
	return "", err
}

// checkIWARPPath is checkIBPath for a target that answers pings. TCP would take many minutes to give up.
func (b *Backend) checkIWARPPath(ctx context.Context, s ibsrp.Session) (broken string, err error) {
	dest, err := netip.ParseAddrPort(s.Address())
	if err != nil {
		return "", err
	}
	l, err := b.linkOf(ctx, s.Port, s.Source(), dest.Addr())
	if err != nil {
		return "", err
	}
	for range pingRounds {
		err = b.driver.Ping(ctx, l.Local, l.Peer)
		if !errors.Is(err, os.ErrDeadlineExceeded) && !errors.Is(err, syscall.EHOSTUNREACH) {
			return "", err
		}
	}
	return "the target no longer answers pings", context.Cause(ctx)
}

// answersPings reports whether r is on iWARP, and pings can later show whether its target is there.
func (b *Backend) answersPings(ctx context.Context, r ibsrp.Request) bool {
	if !b.ports.Adapter(localport.ID(r.Port)).IsIWARP() {
		return false
	}
	l, err := b.linkOf(ctx, r.Port, r.Source, r.Dest.Addr())
	return err == nil && b.driver.Ping(ctx, l.Local, l.Peer) == nil
}

// linkOf finds the way to a peer, which must lead through a port. source may be invalid.
func (b *Backend) linkOf(ctx context.Context, port ibsrp.Port, source, peer netip.Addr) (localport.Link, error) {
	l, err := b.ports.Route(ctx, source, peer.String())
	if err == nil && (l.Adapter == nil || l.Adapter.ID() != localport.ID(port)) {
		err = fmt.Errorf("the route to %v no longer leads through %v", peer, port)
	}
	return l, err
}

func silent(err error) bool {
	return errors.Is(err, mad.ErrTimeout) || errors.Is(err, context.DeadlineExceeded)
}

func (b *Backend) openFabricPort(ctx context.Context, p ibsrp.Port) ioc.Port {
	a := b.ports.Adapter(localport.ID(p))
	if a == nil {
		return ioc.Port{Name: p.String(), Err: fmt.Errorf("the port %v cannot be read", p)}
	}
	return b.ports.Open(ctx, a)
}

// askSM fails if the subnet manager is silent, so that the kernel is not left to wait for it.
// It notes the target's LID.
// Any other trouble is left for the kernel's own query to report.
func (b *Backend) askSM(ctx context.Context, r *ibsrp.Request) error {
	port := b.openFabricPort(ctx, r.Port)
	if port.Err != nil {
		return nil
	}
	path, err := b.resolver.PathRecord(ctx, port, r.Target.Addr)
	switch {
	case err == nil:
		r.Target.Addr.LID = path.DLID
	case errors.Is(ctx.Err(), context.Canceled):
		return fmt.Errorf("ask the subnet manager for a path: %w", err)
	case ctx.Err() != nil || silent(err):
		return errcode.Wrap(errcode.TimedOut, fmt.Errorf("%w: %w", ibsrp.ErrNoSM, err), errcode.CheckSM)
	}
	return nil
}
