package up

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/attach"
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
func (m *Machine) watch(ctx context.Context, view *fabricView) {
	for ctx.Err() == nil {
		_ = m.withHost(func(h *attach.Host) error { // the logins report the same failures
			return h.Watch(ctx, view.note, func(error) {})
		})
		select {
		case <-time.After(lastingPause):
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

// wake makes the targets on InfiniBand due. One that is busy goes again, as its scan may have come too early.
//
// A further port of an attached service needs no scan, which would wait for every silent port on the fabric.
// Anything else does, as the lowest of a new target's ports must be known before the first login.
func (r *run) wake(view *fabricView) {
	known, fresh := view.take()
	for _, t := range r.targets {
		if !t.onFabric() {
			continue
		}
		t.pause.Reset()
		needsScan := !t.due.IsZero() && t.known == nil || slices.ContainsFunc(fresh, func(f ioc.Target) bool { return !t.hasService(f) })
		t.known, t.due = known, time.Now()
		if needsScan {
			t.known, t.due = nil, time.Now().Add(pollTime) // they come in bursts
		}
	}
}

// hasService reports whether t has a session to a service from the same local port.
func (t *target) hasService(found ioc.Target) bool {
	return slices.ContainsFunc(t.Sessions, func(a attach.Attachment) bool {
		return a.Port == found.Port && a.IOCGUID == found.Controller.GUID && a.IDExt == found.Service.IDExt
	})
}
