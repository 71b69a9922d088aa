package up

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/ioc"
)

// fabricView is the services that a daemon's watch of InfiniBand has found.
type fabricView struct {
	// appeared is signalled when fresh gains a service.
	appeared chan struct{}

	mu           sync.Mutex
	known, fresh []ioc.Target
}

// watch fills the view until ctx ends. It waits for an adapter if there is none.
func (rc *Reconciler) watch(ctx context.Context, view *fabricView) {
	for ctx.Err() == nil {
		_ = rc.withHost(func(h *attach.Host) error { // the logins report the same failures
			if h.Ports.HasFabric() {
				h.Kernel.PrepareLogins()
			}
			return h.Resolver.Watch(ctx, view.note, func(error) {})
		})
		select {
		case <-time.After(permanentPause):
		case <-ctx.Done():
		}
	}
}

func (v *fabricView) note(e ioc.Event) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.known = slices.DeleteFunc(v.known, func(t ioc.Target) bool {
		return t.Port == e.Target.Port && t.Addr.GID == e.Target.Addr.GID && t.Addr.PKey == e.Target.Addr.PKey &&
			t.Controller.GUID == e.Target.Controller.GUID && t.Service == e.Target.Service
	})
	if e.Kind != ioc.Added {
		return
	}
	v.known, v.fresh = append(v.known, e.Target), append(v.fresh, e.Target)
	if len(v.appeared) == 0 {
		v.appeared <- struct{}{}
	}
}

// take returns all services, and those that have appeared since the last call.
func (v *fabricView) take() (known, fresh []ioc.Target) {
	v.mu.Lock()
	defer v.mu.Unlock()
	known, fresh = slices.Clone(v.known), v.fresh
	v.fresh = nil
	return known, fresh
}

// earlyTime is our choice: how long the early logins have the processor to themselves.
const earlyTime = 3 * time.Second

// wake acts on the services that have appeared. A further port of an attached service is logged in to at once.
func (r *run) wake(ctx context.Context, view *fabricView) {
	ended, running := make(chan struct{}), 0
	over, stop := context.WithTimeout(ctx, earlyTime)
	defer stop()
	for appeared := true; over.Err() == nil; {
		if appeared {
			known, fresh := view.take()
			running += r.logInEarly(ctx, fresh, func() {
				select {
				case ended <- struct{}{}:
				case <-over.Done():
				}
			})
			r.makeDue(known, fresh)
		}
		if running == 0 {
			return
		}
		appeared = false
		select {
		case <-view.appeared:
			appeared = true
		case <-ended:
			running--
		case <-over.Done():
		}
	}
}

// logInEarly starts a login to each fresh port of an attached service, and returns how many.
// Their results are dropped: the target's next attempt finds the sessions, or meets the same failure.
func (r *run) logInEarly(ctx context.Context, fresh []ioc.Target, ended func()) (started int) {
	for _, t := range r.targets {
		stated := slices.ContainsFunc(t.entry.Paths, func(p config.Target) bool { return p.Form != config.FormIOCGUID })
		for _, found := range fresh {
			if stated || t.barred != nil || !t.hasService(found) || t.hasPath(found) {
				continue
			}
			o := r.options(t.entry, SuppressedIn(r.RunDir))
			o.Known, o.KnownAt = []ioc.Target{found}, time.Now()
			started++
			r.logins.Go(func() {
				defer ended()
				limited, cancel := errcode.WithTimeout(ctx, r.Config.Timeout)
				defer cancel()
				r.try(limited, t, o)
			})
		}
	}
	return started
}

// makeDue has the targets on InfiniBand try again. One that is busy does too, as its scan may have come too early.
//
// A further port of an attached service needs no scan, which would wait for every silent port on the fabric.
// Anything else does, as the lowest of a new target's ports must be known before the first login.
func (r *run) makeDue(known, fresh []ioc.Target) {
	for _, t := range r.targets {
		if !t.onFabric() {
			continue
		}
		t.pause.Reset()
		needsScan := !t.due.IsZero() && t.known == nil ||
			slices.ContainsFunc(fresh, func(f ioc.Target) bool { return !t.hasService(f) })
		t.known, t.due = known, time.Now().Add(pollTime) // they come in bursts
		if needsScan {
			t.known = nil
		}
	}
}

func (t *target) hasPath(found ioc.Target) bool {
	return slices.ContainsFunc(t.Sessions, func(a backend.Attachment) bool {
		return isOf(a, found) && a.Address == found.Addr.GID.String()
	})
}

// isOf is only for the kernel's sessions. The daemon scans for its own.
func isOf(a backend.Attachment, found ioc.Target) bool {
	return a.Frontend == backend.Kernel &&
		a.Port == found.Port && a.IOCGUID == found.Controller.GUID && a.IDExt == found.Service.IDExt
}

// hasService reports whether t has a session to a service from the same local port.
func (t *target) hasService(found ioc.Target) bool {
	return slices.ContainsFunc(t.Sessions, func(a backend.Attachment) bool { return isOf(a, found) })
}
