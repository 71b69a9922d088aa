package nexus

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

// Our choices.
const (
	// plainSpacing is above the time of a login that works.
	plainSpacing = 100 * time.Millisecond
	// yieldTime lets another member log in first.
	yieldTime = time.Second
)

// errSiblingUp ends a plain login that would evict a link.
var errSiblingUp = errors.New("another address with the same port IDs has logged in")

// Group is the nexuses that have the same two port IDs. Nothing tells whether two of their addresses are one target
// port, where a plain login evicts all other channels. So a member logs in plainly only while none has a link.
// The zero value is ready for use.
type Group struct {
	mu    sync.Mutex
	links []*Link
	// joining counts the members whose first channel is open, and has no link yet.
	joining int
	// excluded counts the members that the target has refused for being a further channel.
	excluded int
	// line has the members that have given their links up for the others, the earliest first.
	// Their turns count from vacant, when the group last lost its last link.
	line   []*Nexus
	vacant time.Time
	// occupied is cancelled when the group gets its first link, and vacated is closed when it loses its last.
	// Both are made on demand.
	occupied  context.Context //nolint:containedctx // only a signal
	occupy    context.CancelFunc
	vacated   chan struct{}
	nextPlain time.Time
}

func (g *Group) add(l *Link) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.links = append(g.links, l)
	g.occupyLocked()
}

// join makes a member count as having a link, until done is called.
func (g *Group) join() (done func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.joining++
	g.occupyLocked()
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.joining--
	}
}

func (g *Group) addExcluded(n int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.excluded += n
}

// excludes reports whether a member can log in only once no other has a link.
func (g *Group) excludes() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.excluded > 0
}

func (g *Group) occupyLocked() {
	if g.occupied != nil {
		g.occupy()
		g.occupied, g.occupy = nil, nil
	}
}

func (g *Group) remove(l *Link) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.links = slices.DeleteFunc(g.links, func(other *Link) bool { return other == l })
	if len(g.links) > 0 {
		return
	}
	g.vacant = time.Now()
	if g.vacated != nil {
		close(g.vacated)
		g.vacated = nil
	}
}

// sendBack makes a member log in after all others, so that two useless ones cannot keep a third out.
func (g *Group) sendBack(n *Nexus) {
	g.leaveLine(n)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.line = append(g.line, n)
}

func (g *Group) leaveLine(n *Nexus) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.line = slices.DeleteFunc(g.line, func(other *Nexus) bool { return other == n })
}

// awaitTurn returns at once, unless the member is in the line.
func (g *Group) awaitTurn(ctx context.Context, n *Nexus) {
	for ctx.Err() == nil {
		g.mu.Lock()
		place := slices.Index(g.line, n) + 1
		left := time.Until(g.vacant.Add(time.Duration(place) * yieldTime))
		g.mu.Unlock()
		if left <= 0 {
			return
		}
		ctxtime.Sleep(ctx, left)
	}
}

func (g *Group) hasOnly(l *Link) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(g.links) == 1 && g.links[0] == l
}

// anyLink returns the link of a member, or nil.
func (g *Group) anyLink() *Link {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.links) == 0 {
		return nil
	}
	return g.links[0]
}

// waitWhileUp waits for d, but only for as long as a member has a link, or until it is woken.
func (g *Group) waitWhileUp(ctx context.Context, d time.Duration, wake <-chan struct{}) {
	g.mu.Lock()
	if len(g.links) == 0 {
		g.mu.Unlock()
		return
	}
	if g.vacated == nil {
		g.vacated = make(chan struct{})
	}
	vacated := g.vacated
	g.mu.Unlock()
	select {
	case <-vacated:
	case <-wake:
	case <-time.After(d):
	case <-ctx.Done():
	}
}

// plainly runs a plain login, unless a member has a link. The attempt ends with errSiblingUp once one has.
// Attempts start plainSpacing apart, since two that succeed together would evict each other.
func (g *Group) plainly(ctx context.Context, attempt func(context.Context) error) error {
	g.mu.Lock()
	if len(g.links) > 0 || g.joining > 0 {
		g.mu.Unlock()
		return errSiblingUp
	}
	if g.occupied == nil {
		g.occupied, g.occupy = context.WithCancel(context.Background())
	}
	occupied, wait := g.occupied, max(time.Until(g.nextPlain), 0)
	g.nextPlain = time.Now().Add(wait + plainSpacing)
	g.mu.Unlock()

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stop := context.AfterFunc(occupied, func() { cancel(errSiblingUp) })
	defer stop()
	ctxtime.Sleep(ctx, wait)
	if occupied.Err() != nil {
		return errSiblingUp
	}
	err := attempt(ctx)
	if err != nil && occupied.Err() != nil {
		return errSiblingUp
	}
	return err
}
