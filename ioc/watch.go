package ioc

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/sa"
)

// Our choices.
const (
	portPoll = 2 * time.Second
	// trapDelay gathers a burst of traps. They cause at most maxLookups in each minScanGap; more wait for one full scan.
	trapDelay  = 20 * time.Millisecond
	maxLookups = 32
	maxNotices = 4096
	// minScanGap is the least time between full scans that traps or a failure of the SA cause.
	minScanGap = 5 * time.Second
	// unsubscribeTimeout bounds the unsubscribing.
	unsubscribeTimeout = time.Second
)

var traps = []sa.Trap{sa.TrapInService, sa.TrapOutOfService, sa.TrapCapabilities}

// Watch calls report, one call at a time, with every target that is there and then with each
// change, until ctx ends. It acts on traps, on changes of the local ports and their SM, and on a
// periodic scan. A target is removed when the SA or its own port no longer lists it, or the local
// port is lost: silence removes nothing.
func (a *Agent) Watch(ctx context.Context, report func(Event)) {
	var mu sync.Mutex
	emit := func(e Event) {
		mu.Lock()
		defer mu.Unlock()
		report(e)
	}
	watchers := make(map[string]*watcher)
	for ticker := time.Tick(portPoll); ctx.Err() == nil; {
		gone := maps.Clone(watchers)
		for _, p := range a.ports() {
			delete(gone, p.Name)
			known := newInventory(emit)
			if w := watchers[p.Name]; w != nil {
				if w.equal(p) {
					continue
				}
				w.stop()
				known = w.known
			}
			watchers[p.Name] = a.startWatcher(ctx, p, known)
		}
		for name, w := range gone {
			w.stop()
			w.known.begin().end(everything)
			delete(watchers, name)
		}
		select {
		case <-ticker:
		case <-ctx.Done():
		}
	}
	for _, w := range watchers {
		w.stop()
	}
}

func (p Port) equal(q Port) bool {
	return fmt.Sprint(p.Err) == fmt.Sprint(q.Err) && p.MADs == q.MADs && p.LID == q.LID && p.GID == q.GID &&
		p.SM == q.SM && slices.Equal(p.PKeys, q.PKeys) && p.Reports == q.Reports
}

// watcher watches from one local port, for as long as that does not change.
type watcher struct {
	*scanner
	known    *inventory
	rescan   time.Duration
	notices  chan sa.Notice
	overflow atomic.Bool
	lookups  int // since window
	window   time.Time
	stop     func() // waits
}

func (a *Agent) startWatcher(watch context.Context, p Port, known *inventory) *watcher {
	w := &watcher{
		scanner: a.scanner(p), known: known, rescan: cmp.Or(a.cfg.Rescan, defaults.Rescan),
		notices: make(chan sa.Notice, maxNotices),
	}
	ctx, cancel := context.WithCancel(watch)
	var running sync.WaitGroup
	w.stop = func() {
		cancel()
		running.Wait()
	}
	if p.Err != nil {
		pass := known.begin()
		pass.fail(&ScanError{Port: p.Name, Err: p.Err})
		pass.end(everything)
		return w
	}
	running.Go(func() {
		sa.HandleReports(w.MADs, w.notice)
		defer sa.HandleReports(w.MADs, nil)
		w.run(ctx)
		if watch.Err() != nil { // otherwise the next watcher takes the subscriptions over
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), unsubscribeTimeout)
			defer cancel()
			_ = w.inform(ctx, w.sa.Unsubscribe) // the SA also drops a subscriber that has left the subnet
		}
	})
	return w
}

func (w *watcher) notice(n sa.Notice) {
	select {
	case w.notices <- n:
	default:
		w.overflow.Store(true)
	}
}

func (w *watcher) inform(ctx context.Context, call func(context.Context, sa.Trap) error) error {
	if !w.Reports {
		return nil
	}
	return cmp.Or(fanout.Map(len(traps), traps, func(t sa.Trap) error { return call(ctx, t) })...)
}

func (w *watcher) run(ctx context.Context) {
	var due, subscribed time.Time
	for {
		var ok bool
		select {
		case <-ctx.Done():
			return
		case <-time.After(time.Until(due)):
			ok = w.scanAll(ctx, &subscribed)
			if ok {
				due = time.Now().Add(w.rescan - rand.N(w.rescan/8+1)) // so that nodes do not all scan at once
				continue
			}
			due = time.Now().Add(w.rescan)
		case first := <-w.notices:
			ok = w.follow(ctx, first)
		}
		if !ok && time.Until(due) > 2*minScanGap {
			due = time.Now().Add(minScanGap + rand.N(minScanGap))
		}
	}
}

// scanAll scans the whole subnet. It renews the subscriptions about once a period,
// because an SM that has restarted knows none.
func (w *watcher) scanAll(ctx context.Context, subscribed *time.Time) (ok bool) {
	var refused error
	if time.Since(*subscribed) > w.rescan/2 {
		refused = w.inform(ctx, w.sa.Subscribe)
		if refused == nil {
			*subscribed = time.Now()
		}
	}
	return w.update(ctx, everything, func(found func(finding)) error {
		err := w.scan(ctx, found)
		if err == nil && refused != nil {
			found(finding{failures: []*ScanError{{Port: w.Name, Err: fmt.Errorf("subscribe to traps: %w", refused)}}})
		}
		return err
	})
}

// follow looks at the ports that traps have named, and reports whether that has settled them.
// The SA passes trap 144 on before it has read the port's new capabilities. So a port that announces
// device management is asked directly. Only the SA removes a port, since traps may arrive out of order.
func (w *watcher) follow(ctx context.Context, first sa.Notice) (ok bool) {
	select {
	case <-time.After(trapDelay):
	case <-ctx.Done():
		return true
	}
	named, known := make(map[mad.Addr]bool), w.known.ports()
	announced := make(map[mad.LID]bool) // by trap 144: whether the port has device management
	note := func(n sa.Notice) {
		if n.Trap == sa.TrapCapabilities {
			announced[n.LID] = n.Capabilities&sa.IsDM != 0
		}
		addr := mad.Addr{LID: n.LID, GID: n.GID}
		// Most traps are about hosts. Only a new port's capabilities have to be asked for.
		if addr != (mad.Addr{}) && (n.Trap == sa.TrapInService || announced[n.LID] || known[addr]) {
			named[addr] = true
		}
	}
	note(first)
	for range len(w.notices) {
		note(<-w.notices)
	}
	if time.Since(w.window) > minScanGap {
		w.window = time.Now()
		w.lookups = 0
	}
	w.lookups += len(named)
	if w.overflow.Swap(false) || w.lookups > maxLookups {
		return false
	}
	var remotes []remote
	for addr := range named {
		remotes = append(remotes, remote{lid: addr.LID, gid: addr.GID, hasDM: announced[addr.LID]})
	}
	scope := func(addr mad.Addr) bool { return named[mad.Addr{LID: addr.LID}] || named[mad.Addr{GID: addr.GID}] }
	if !w.update(ctx, scope, func(found func(finding)) error { return w.visit(ctx, remotes, found) }) {
		return false
	}
	known = w.known.ports()
	for lid, hasDM := range announced {
		if !hasDM && known[mad.Addr{LID: lid}] {
			return false
		}
	}
	return true
}

// update runs a scan that covers the addresses in scope.
func (w *watcher) update(
	ctx context.Context, scope func(mad.Addr) bool, scan func(found func(finding)) error,
) (ok bool) {
	pass := w.known.begin()
	err := scan(func(f finding) {
		if ctx.Err() == nil { // later failures come from the cancellation
			pass.add(f)
		}
	})
	switch {
	case ctx.Err() != nil:
	case err != nil:
		pass.fail(&ScanError{Port: w.Name, Err: err})
	default:
		pass.end(scope)
	}
	return err == nil
}
