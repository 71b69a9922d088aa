//go:build verbs

package verbs

import (
	"context"
	"errors"
	"fmt"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/verbs/internal/rdma"
)

var (
	errUnknownKey = errors.New("no buffer is registered under that key")
	errSharedKey  = errors.New("several buffers have that key, so only Revoke can tell them apart")
	errBind       = errors.New("the adapter cannot bind a memory window")
)

// Register copies buf if the peer is to read it. Its window is bound with the next message.
func (l *link) Register(buf []byte, access connection.Access) (connection.Region, error) {
	if len(buf) > l.cfg.Memory/2 {
		return connection.Region{}, fmt.Errorf("a buffer of %d bytes exceeds half of the connection's memory of %d",
			len(buf), l.cfg.Memory)
	}
	if access != connection.RemoteRead && access != connection.RemoteWrite {
		return connection.Region{}, fmt.Errorf("a buffer cannot have the access %d", access)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for retried := false; ; retried = true {
		l.prepareBatchLocked()
		if l.err != nil {
			return connection.Region{}, l.err
		}
		if region, ok := l.buffers.take(l.qp, buf, access); ok {
			return region, nil
		}
		if retried {
			l.starved = true
			return connection.Region{}, connection.ErrFull
		}
		l.awaitCompletionLocked()
		l.invalidateLocked()
		l.postUnlessHeldLocked()
	}
}

// Revoke ends the use of a region's buffer at once. The window on its piece is invalidated a little later.
func (l *link) Revoke(r connection.Region, claimed int) (moved int, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.revokeLocked(r, claimed)
}

// Invalidate is Revoke for a peer that claims the whole buffer. So it copies only pages that have been filled.
func (l *link) Invalidate(key connection.RKey) (moved int, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil {
		return 0, l.err
	}
	switch regions := l.buffers.withKey(key); len(regions) {
	case 0:
		return 0, errUnknownKey
	case 1:
		return l.revokeLocked(regions[0], int(regions[0].Len))
	default:
		return 0, errSharedKey
	}
}

func (l *link) revokeLocked(r connection.Region, claimed int) (moved int, err error) {
	if l.err != nil {
		return 0, l.err
	}
	a, offset := l.buffers.find(r)
	if a == nil {
		return 0, errUnknownKey
	}
	moved = l.buffers.give(a, offset, claimed)
	switch {
	case l.buffers.hasWindows():
		l.planInvalidationLocked()
	case l.starved: // no completion will follow
		l.events.Wake()
	}
	return moved, nil
}

func (l *link) OnRoom(notify func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.onRoom = notify
}

// offerRoomLocked makes the callback that follows an ErrFull, releasing mu meanwhile.
func (l *link) offerRoomLocked() {
	notify := l.onRoom
	if !l.starved || notify == nil {
		return
	}
	l.starved = false
	l.mu.Unlock()
	notify()
	l.mu.Lock()
}

// tryWindow uses one window of a link that has not started, since an adapter may only claim to have them.
// It does so twice, as adapters differ in how a key changes. A failure ends the connection.
func (l *link) tryWindow(ctx context.Context) error {
	b := &l.buffers
	if !b.hasWindows() {
		return nil
	}
	unmade := b.unmade
	b.unmade = 0 // which leaves the first
	defer func() { b.unmade = unmade }()
	if err := l.bindAndInvalidate(ctx); err != nil {
		return err
	}
	return l.bindAndInvalidate(ctx)
}

func (l *link) bindAndInvalidate(ctx context.Context) error {
	b := &l.buffers
	region, _ := b.take(l.qp, make([]byte, 1), connection.RemoteRead) // all is free
	a, offset := b.find(region)
	b.give(a, offset, 0)
	b.invalidate(l.qp)
	if err := l.qp.Post(); err != nil {
		return fmt.Errorf("%w: %w", errBind, err)
	}
	stop := wakeAfter(ctx, l.events.Waiter)
	defer stop()
	var failure error
	err := l.events.Until(func() bool {
		_, failure = l.qp.Poll(rdma.TakeEvents | rdma.ArmSends)
		b.retire(l.qp.Completed())
		return failure != nil || b.closing.empty()
	})
	switch {
	case err != nil:
		return context.Cause(ctx)
	case failure != nil:
		return fmt.Errorf("%w: %w", errBind, failure)
	}
	return nil
}
