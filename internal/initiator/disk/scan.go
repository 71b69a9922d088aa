package disk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Our choices.
const (
	usualLUNs     = 255
	maxLUNs       = 16384
	parallelScans = 8
	// spareLUNs is few, since Linux's target fills every buffer, and a look should need no large packets.
	spareLUNs = 16
)

// Found is what a scan has learnt of one logical unit.
type Found struct {
	// Info has at least its Number. With Err it may have a WWID too.
	Info Info
	Err  error
	// Disk is set by [Opener.Open], unless Err is.
	Disk *Disk

	addr scsi.LUN
}

// Scan describes the disks of a nexus in order of number: all, or those of the given numbers that exist. It skips units
// that are not disks, and changes nothing. If ctx ends, it returns what it has found together with the error.
//
// It waits up to a command's timeout for a unit that is becoming ready. If the nexus has another disk, it waits for
// at most half of the time that ctx has left. A nexus that roams leaves a port that serves none of its disks.
func Scan(ctx context.Context, n *nexus.Nexus, cfg Config, numbers ...uint64) ([]Found, error) {
	return scan(ctx, n, numbers, func(addr scsi.LUN) Found {
		seen, err := describeOn(ctx, n, addr, cfg)
		return Found{Info: seen.info, Err: err}
	})
}

// Opener opens the disks of one nexus. Its zero value is ready for use, and it is safe for concurrent use.
type Opener struct {
	mu sync.Mutex
	// opening has a lock for each LUN, so that no call finds a disk that another may yet close.
	opening map[scsi.LUN]mutex
}

func (o *Opener) lockOf(addr scsi.LUN) mutex {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.opening == nil {
		o.opening = make(map[scsi.LUN]mutex)
	}
	if _, ok := o.opening[addr]; !ok {
		o.opening[addr] = newMutex()
	}
	return o.opening[addr]
}

// Open is like [Scan], and opens and fences each disk with the nexus as its only path.
// A disk that is already open on the nexus is returned again, with its present size.
func (o *Opener) Open(ctx context.Context, n *nexus.Nexus, cfg Config, numbers ...uint64) ([]Found, error) {
	return scan(ctx, n, numbers, func(addr scsi.LUN) Found {
		lock := o.lockOf(addr)
		if err := lock.Lock(ctx); err != nil {
			return Found{Info: Info{Number: addr.Number()}, Err: err}
		}
		defer lock.Unlock()
		seen, err := describeOn(ctx, n, addr, cfg)
		if err != nil {
			return Found{Info: seen.info, Err: err}
		}
		d, err := open(ctx, n, addr, cfg, seen)
		return Found{Info: seen.info, Disk: d, Err: err}
	})
}

func describeOn(ctx context.Context, n *nexus.Nexus, addr scsi.LUN, cfg Config) (*description, error) {
	seen := &description{info: Info{Number: addr.Number()}}
	err := onNexus(ctx, n, addr, "the scan", func(u unit) (err error) {
		seen, err = u.describe(ctx, cfg, false)
		return err
	})
	return seen, err
}

func open(ctx context.Context, n *nexus.Nexus, addr scsi.LUN, cfg Config, seen *description) (*Disk, error) {
	p := findOpen(n, addr, seen)
	isNew := p == nil
	if isNew {
		d := newDisk(seen.info, cfg)
		if n.Config().Recovery != nil { // an earlier session may have left writes in flight
			d.fence.add(&doubt{span: everything})
		}
		p, _ = d.addPath(n, addr) // a first path is never refused
	}
	d := p.d
	d.adopt(map[*Path]*description{p: seen}, true)
	d.fence.allowRetry()
	err := d.onPaths(ctx, &search{what: "the scan", patience: impatient}, func(route) error { return nil })
	if err == nil {
		err = d.awaitFence(ctx, everything, false, impatient)
	}
	if err != nil {
		if isNew {
			d.Close()
		}
		return nil, err
	}
	if d.fence.postponed.Load() != nil {
		d.fence.allowRetry()
	}
	return d, nil
}

// findOpen returns the path of an open disk that fits a description, or nil.
// If the LUN has had several disks, all of them must check their identity again.
func findOpen(n *nexus.Nexus, addr scsi.LUN, seen *description) (found *Path) {
	listeners := n.Listeners(addr)
	for _, l := range listeners {
		if len(listeners) > 1 {
			l.NoteAttention()
		}
		p, ok := l.(listener)
		if ok && p.d.stopped() == nil && p.d.known.Load().clash(seen.names, seen.capacity) == nil {
			found = p.Path
		}
	}
	return found
}

func scan(ctx context.Context, n *nexus.Nexus, numbers []uint64, look func(scsi.LUN) Found) ([]Found, error) {
	addrs, err := reportLUNs(ctx, n, usualLUNs)
	if err != nil {
		return nil, err
	}
	var units []*Found
	for _, addr := range addrs {
		if len(numbers) == 0 || slices.Contains(numbers, addr.Number()) {
			units = append(units, &Found{addr: addr, Err: errNotADisk})
		}
	}
	lookUntilReady(ctx, n, units, look)
	var found []Found
	for _, u := range units {
		if !errors.Is(u.Err, errNotADisk) {
			found = append(found, *u)
		}
	}
	return found, cmp.Or(n.Err(), context.Cause(ctx))
}

// lookUntilReady looks at units, and again at those that are not ready. It waits between rounds rather than
// in each command, so that units which are not ready cannot use up the time of the others.
func lookUntilReady(ctx context.Context, n *nexus.Nexus, units []*Found, look func(scsi.LUN) Found) {
	start, cfg := time.Now(), n.Config()
	sharedLimit := cfg.CommandTimeout
	if deadline, ok := ctx.Deadline(); ok {
		sharedLimit = min(sharedLimit, time.Until(deadline)/2)
	}
	starting := func(u *Found) bool { return becomingReady(u.Err) }
	pending := slices.Clone(units)
	for pause := firstPause; ; pause = min(2*pause, maxPause) {
		lookOnce(ctx, pending, look)
		hasDisk := n.InUse() || slices.ContainsFunc(units, func(u *Found) bool { return u.Err == nil })
		mayLeave := !hasDisk && n.CanRoam()
		pending = slices.DeleteFunc(pending, func(u *Found) bool {
			retry := starting(u) || mayLeave && errors.Is(u.Err, ErrStandby)
			return !retry
		})
		left := cfg.CommandTimeout - time.Since(start)
		if hasDisk {
			left = sharedLimit - time.Since(start)
		}
		if len(pending) == 0 || left <= 0 || ctx.Err() != nil {
			return
		}
		if link := n.Link(); link != nil && !slices.ContainsFunc(pending, starting) {
			roam(link, pending[0].Err)
		}
		ctxtime.Sleep(ctx, min(pause, left))
	}
}

// lookOnce makes one attempt on each unit. An attempt that ctx cuts short leaves the earlier result.
func lookOnce(ctx context.Context, units []*Found, look func(scsi.LUN) Found) {
	fanout.Map(parallelScans, units, func(u *Found) struct{} {
		found := look(u.addr)
		if ctx.Err() == nil || found.Err == nil {
			found.addr = u.addr
			*u = found
		}
		return struct{}{}
	})
}

// List returns the numbers of a nexus's logical units in order. expected is about how many there are.
func List(ctx context.Context, n *nexus.Nexus, expected int) (numbers []uint64, err error) {
	addrs, err := reportLUNs(ctx, n, min(expected+spareLUNs, maxLUNs))
	for _, addr := range addrs {
		numbers = append(numbers, addr.Number())
	}
	return numbers, err
}

// reportLUNs returns the units in order of number. Its first command has room for that many.
func reportLUNs(ctx context.Context, n *nexus.Nexus, room int) ([]scsi.LUN, error) {
	var list scsi.LUNList
	for ; ; room = list.Total {
		err := reportPatiently(ctx, n, scsi.LUN{}, scsi.ReportLUNs(uint32(scsi.LUNListLen(room))), list.Parse)
		switch {
		case err != nil:
			return nil, err
		case list.Total > maxLUNs:
			return nil, fmt.Errorf("the target has %d LUNs, and the limit is %d", list.Total, maxLUNs)
		case list.Total > room:
			continue
		case len(list.LUNs) < list.Total:
			return nil, fmt.Errorf("the target lists %d of its %d LUNs", len(list.LUNs), list.Total)
		}
		slices.SortFunc(list.LUNs, func(a, b scsi.LUN) int { return cmp.Compare(a.Number(), b.Number()) })
		return slices.Compact(list.LUNs), nil
	}
}
