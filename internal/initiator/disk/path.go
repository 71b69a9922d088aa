package disk

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/lunstat"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Path is one nexus and one LUN number that should lead to a disk.
type Path struct {
	d    *Disk
	n    *nexus.Nexus
	addr scsi.LUN

	// attentions counts the events after which the unit may be another disk, or in another state: unit attentions,
	// asynchronous events, being reported missing, and lost links. identified is its value when it last was this disk.
	attentions, identified atomic.Uint64
	identifying            mutex
	// prepared is the link on which the disk's [PrepareFunc] has succeeded.
	prepared atomic.Pointer[nexus.Link]
	// excluded is the link on which a reservation has refused a check.
	excluded atomic.Pointer[nexus.Link]
	// The next request starts a check if attentions is not looked, or the disk's age has reached due.
	looked atomic.Uint64
	due    atomic.Int64
	check  atomic.Pointer[check] // the one that is running; set under the disk's lock
	rank   atomic.Uint32
	// troubled says that problem is set, and missing that the target last had no such unit.
	troubled, missing, drained atomic.Bool

	// commands and writes count what is in flight.
	commands, writes atomic.Int64
	dirt             dirt
	reservation      atomic.Pointer[sighting]

	// The disk's lock guards these.
	described *description // nil until the path has first shown this disk
	problem   error        // of the last check
	clashes   bool         // problem says that it is another disk
	access    access
	// unprepared counts the calls of [Path.PrepareAgain].
	unprepared uint64

	counting sync.Mutex
	io       lunstat.IO
	// lastWrite is the disk's age at the start of the last WRITE that has succeeded.
	lastWrite time.Duration
}

// PathStatus is what a disk knows of a path.
type PathStatus struct {
	// Access is nil if the unit has no ALUA, or its state is not known.
	Access *scsi.AccessState
	// Identified says that the path is up, and has shown this disk since its login.
	// Prepared says that the disk's [PrepareFunc] has passed since then too.
	Identified, Prepared bool
	// Ready says that it is prepared, active, not drained and without a problem. InUse says that no other is better.
	Ready, InUse bool
	Drained      bool
	// Problem is why its last check has failed. It wraps [ErrChanged] if the path leads to another disk.
	Problem error
}

// AddPath adds a path, or returns it if the disk has it. The nexus may be down.
// The path carries I/O only once it has shown that it leads to this disk.
func (d *Disk) AddPath(n *nexus.Nexus, lun uint64) (*Path, error) {
	return d.addPath(n, scsi.NewLUN(lun))
}

func (d *Disk) addPath(n *nexus.Nexus, addr scsi.LUN) (*Path, error) {
	p := &Path{d: d, n: n, addr: addr, identifying: newMutex()}
	p.attentions.Store(1)
	n.Listen(addr, listener{p})
	for _, other := range p.rivals() {
		d.inherit(other.d)
		other.attentions.Add(1)
	}
	kept, err := d.insert(p)
	if kept != p {
		n.Unlisten(addr, listener{p})
	}
	return kept, err
}

// insert adds p to the list. It returns an equal path instead, if there is one.
func (d *Disk) insert(p *Path) (*Path, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	paths := *d.paths.Load()
	for _, other := range paths {
		sameIDs := other.n.Config().Group == p.n.Config().Group
		switch {
		case other.n == p.n && other.addr == p.addr:
			return other, nil
		case other.n == p.n:
			return nil, fmt.Errorf("LUNs %d and %d of one path cannot be one disk", other.LUN(), p.LUN())
		case d.Info().WWID == "" && (!sameIDs || other.addr != p.addr):
			return nil, errors.New("a disk without a WWID cannot be recognised behind other port IDs or LUN numbers")
		}
	}
	d.paths.Store(new(append(slices.Clip(paths), p)))
	d.signalLocked()
	return p, nil
}

// rivals returns the paths of other disks that have been behind the same LUN of the nexus.
func (p *Path) rivals() (rivals []*Path) {
	for _, l := range p.n.Listeners(p.addr) {
		if other, ok := l.(listener); ok && other.d != p.d {
			rivals = append(rivals, other.Path)
		}
	}
	return rivals
}

// inherit takes over what an earlier disk behind one of d's LUNs has left. Its writes may land on either disk.
func (d *Disk) inherit(earlier *Disk) {
	for _, x := range earlier.fence.list() {
		if x.writes > 0 {
			d.fence.add(x.widened())
		}
	}
	if earlier.Info().WWID == d.Info().WWID {
		d.inheritCache(earlier)
	}
}

// RemovePath takes a path away. It first waits for the path's commands, which closing its nexus ends.
func (d *Disk) RemovePath(p *Path) {
	p.drained.Store(true)
	poll(d.open, func() bool { return p.commands.Load() == 0 })
	d.cache.orphan(&p.dirt, false)
	d.mu.Lock()
	d.paths.Store(new(slices.DeleteFunc(d.Paths(), func(other *Path) bool { return other == p })))
	d.current.CompareAndSwap(p, nil)
	d.signalLocked()
	d.mu.Unlock()
	p.unlisten()
}

// unlisten leaves the nexus, unless the next disk behind the LUN has writes to inherit.
func (p *Path) unlisten() {
	if p.d.clean() {
		p.n.Unlisten(p.addr, listener{p})
	}
}

// Paths returns the paths in the order in which they were added.
func (d *Disk) Paths() []*Path { return slices.Clone(*d.paths.Load()) }

func (d *Disk) multipath() bool { return len(*d.paths.Load()) > 1 }

// Nexus returns the path's nexus.
func (p *Path) Nexus() *nexus.Nexus { return p.n }

// LUN returns the disk's number on the path.
func (p *Path) LUN() uint64 { return p.addr.Number() }

// Status returns what is known, without asking the target.
func (p *Path) Status() PathStatus {
	link := p.n.Link()
	s := PathStatus{Prepared: link != nil && p.prepared.Load() == link, Drained: p.drained.Load(), Ready: p.ready()}
	p.d.mu.Lock()
	s.Problem = p.problem
	s.Identified = link != nil && p.access.link == link && !p.clashes && !p.missing.Load()
	if p.access.known {
		s.Access = new(p.access.state)
	}
	p.d.mu.Unlock()
	s.InUse = s.Ready && p.d.inUse(p)
	return s
}

// ready is [PathStatus.Ready]. The path may still need a check before its next command.
func (p *Path) ready() bool {
	link := p.n.Link()
	return link != nil && p.prepared.Load() == link && !p.troubled.Load() && !p.drained.Load() &&
		p.rank.Load() < rankInactive
}

// confirmed reports whether the unit has proved to be this disk since the last event that could have changed it.
func (p *Path) confirmed() bool { return p.identified.Load() == p.attentions.Load() }

// usable reports whether I/O may be sent on link.
func (p *Path) usable(link *nexus.Link) bool {
	return p.confirmed() && p.prepared.Load() == link && !p.drained.Load()
}

func (p *Path) unit(link *nexus.Link) unit { return unit{n: p.n, link: link, addr: p.addr} }

func (p *Path) notify() {
	if notify := p.d.cfg.NotifyPath; notify != nil {
		notify(p)
	}
}

// Collect adds to total what the path has done for the disk since the last call.
func (p *Path) Collect(total *lunstat.IO) {
	p.counting.Lock()
	defer p.counting.Unlock()
	total.Add(p.io)
	p.io = lunstat.IO{}
}

func (p *Path) countError() {
	p.counting.Lock()
	defer p.counting.Unlock()
	p.io.Errors++
}

// earlyFlushTime is our choice: the wait for a flush while I/O still runs.
const earlyFlushTime = 2 * time.Second

// Drain keeps new I/O off the path, waits for its commands until ctx ends, and flushes the disk through it.
// It fails if a write is still in flight, or if the flush shows that writes are lost. The path stays drained even so.
func (p *Path) Drain(ctx context.Context) error {
	early, cancel := context.WithTimeout(ctx, earlyFlushTime)
	defer cancel()
	earlyErr := p.flushBeforeLeaving(early) // so that I/O with no other path does not wait for a full cache
	p.drained.Store(true)
	p.d.signal()
	poll(ctx, func() bool { return p.commands.Load() == 0 })
	err := p.flushBeforeLeaving(ctx)
	switch {
	case earlyErr != nil:
		return p.d.wrap(earlyErr)
	case err != nil:
		return p.d.wrap(err)
	case p.writes.Load() > 0:
		return fmt.Errorf("a write is still in flight: %w", context.Cause(ctx))
	}
	return nil
}

// Undrain lets the path carry I/O again.
func (p *Path) Undrain() {
	p.drained.Store(false)
	p.d.signal()
}

// listener is a path as its nexus sees it.
type listener struct{ *Path }

func (l listener) NoteAttention()  { l.attentions.Add(1) }
func (l listener) NoteState()      { l.d.signal() }
func (l listener) Present() bool   { return !l.missing.Load() && l.d.open.Err() == nil }
func (l listener) Confirmed() bool { return l.confirmed() }
func (l listener) Multipath() bool {
	return l.d.multipath()
}

func (l listener) NoteSense(sense scsi.Sense) {
	if sense.Code == scsi.LUNNotSupported {
		l.noteMissing()
		return
	}
	l.d.noteCacheSense(l.Path, sense)
}

func (l listener) NoteLoss() {
	l.attentions.Add(1)
	l.d.cache.orphan(&l.dirt, true)
	l.d.current.CompareAndSwap(l.Path, nil)
}

func (p *Path) noteMissing() {
	p.missing.Store(true)
	p.attentions.Add(1)
}
