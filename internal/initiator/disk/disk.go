// Package disk presents one logical unit as one disk, over all its paths.
//
// It chooses a path for each command, and repeats the commands that a path loses or refuses. A path carries I/O only
// while it is known to lead to this disk. A write that was lost is in doubt, and whatever overlaps it waits for the
// fence.
package disk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Policy says how I/O uses the paths that have the best access state.
type Policy uint8

// The policies.
const (
	// LeastOutstanding sends each command on the path that has the least work.
	LeastOutstanding Policy = iota
	// Failover stays on one path until that fails, or another has a better state.
	Failover
)

// Config tunes a disk. Its timeouts are those of its nexuses.
type Config struct {
	// MaxTransfer is the largest READ or WRITE in bytes. A LUN may allow less. Zero is the default.
	MaxTransfer int
	// WriteThrough makes every write durable before it returns.
	WriteThrough bool
	Policy       Policy
	// Activate allows SET TARGET PORT GROUPS when none of several paths is active.
	Activate bool
	// NotifyFence, if set, is told of a disk that cannot be fenced. It must not block.
	NotifyFence func(FenceEvent)
	// NotifyPath, if set, is told of a path whose access state or problem has changed. It must not block.
	NotifyPath func(*Path)
}

func (cfg Config) maxTransfer() int { return cmp.Or(cfg.MaxTransfer, defaults.MaxTransfer) }

// Info describes a disk. Its text is safe to print.
type Info struct {
	// Number is the LUN as Linux numbers it.
	Number uint64
	// WWID names the disk itself, as in Linux's sysfs ("naa.6001…"). It is empty if the disk has no name.
	WWID            string
	Vendor, Product string
	// Size, BlockSize and MaxTransfer are in bytes.
	Size                   int64
	BlockSize, MaxTransfer int
	ReadOnly               bool
	// Discard says that the disk can discard.
	Discard bool
}

// Limits says which I/O suits a disk. Its sizes are in bytes.
type Limits struct {
	// PhysicalBlockSize is the least that the disk writes without reading first.
	// Alignment is the offset of the first such block.
	PhysicalBlockSize, Alignment int
	// MinimalTransfer is the size of which transfers should be multiples. OptimalTransfer is zero if it is not stated.
	MinimalTransfer, OptimalTransfer int
	// WriteZeroes says that the disk writes zeroes without being sent them.
	WriteZeroes bool
}

// Disk is one logical unit. It is safe for concurrent use, and a call returns only when its commands have
// completed or have been given up.
type Disk struct {
	cfg   Config
	began time.Time
	open  context.Context //nolint:containedctx // ends with the disk
	end   context.CancelCauseFunc
	work  sync.WaitGroup // the checks of its paths
	spare sync.Pool      // of *attempt

	known   atomic.Pointer[description]
	changed atomic.Pointer[error]
	paths   atomic.Pointer[[]*Path] // replaced under mu, never changed
	turn    atomic.Uint32           // which path wins the next tie
	current atomic.Pointer[Path]    // for Failover
	prepare atomic.Pointer[PrepareFunc]

	blocks blockLock
	// admitting is held while a new path is compared with the others.
	admitting mutex
	// holds counts the reasons to send no I/O: a LUN RESET, a handover, or Close.
	holds atomic.Int32
	fence fence
	cache cache

	registered atomic.Bool
	keyOf      atomic.Pointer[KeyFunc]
	// sharedRegistrations says that the target is known not to be SCST, which ties a registration to one channel.
	sharedRegistrations atomic.Bool
	noWriteSame         atomic.Bool // the unit has refused one

	// mu also guards the state of each path. No method of a nexus that takes its lock is called under it.
	mu        sync.Mutex
	progress  chan struct{} // closed at the next event that a request may wait for; made on demand
	activated time.Time
}

// New returns a disk that a scan has described. It has no path yet. Before its first I/O it is fenced,
// since an earlier session may have left writes in flight.
func New(info Info, cfg Config) *Disk {
	d := newDisk(info, cfg)
	d.fence.add(&doubt{span: everything})
	return d
}

// Resume is like [New], for a disk that a process has left open with up to inDoubt writes in flight.
func Resume(info Info, cfg Config, inDoubt int, packetLifetime time.Duration) *Disk {
	d := New(info, cfg)
	d.cache.addStray()
	if inDoubt > 0 {
		quiet := channel.NewQuiet(cmp.Or(packetLifetime, defaults.PacketLifetime))
		d.fence.add(&doubt{span: everything, writes: inDoubt, quiet: quiet})
	}
	return d
}

// newDisk returns a disk that knows only info. If no disk can fit info, its I/O fails.
func newDisk(info Info, cfg Config) *Disk {
	if info.WWID == "" { // only its address says that another path leads to it
		cfg.Policy = Failover
	}
	d := &Disk{cfg: cfg, began: time.Now(), admitting: newMutex()}
	d.open, d.end = context.WithCancelCause(context.Background())
	d.fence.running = newMutex()
	d.paths.Store(new([]*Path))
	known := &description{info: info, partial: true}
	if supportedBlockSize(int64(info.BlockSize)) {
		blocks := info.Size / int64(info.BlockSize)
		known.capacity = scsi.Capacity{LastLBA: scsi.LBA(blocks - 1), BlockSize: uint32(info.BlockSize)}
		known.info.MaxTransfer = max(info.MaxTransfer/info.BlockSize, 1) * info.BlockSize
	} else {
		d.changed.Store(new(fmt.Errorf("%w: it was described with blocks of %d bytes", ErrChanged, info.BlockSize)))
	}
	d.known.Store(known)
	return d
}

// Info returns the disk's description. Only [Disk.Refresh] and [Opener.Open] change its size.
func (d *Disk) Info() Info { return d.known.Load().info }

// Limits returns what the disk has stated. Until a path has been checked, that is only its block size.
func (d *Disk) Limits() Limits {
	limits := d.known.Load().limits()
	limits.WriteZeroes = limits.WriteZeroes && !d.noWriteSame.Load()
	return limits
}

// Err returns an error that wraps [ErrChanged] once all paths lead to another disk, and nil until then.
func (d *Disk) Err() error {
	if err := d.changed.Load(); err != nil {
		return *err
	}
	return nil
}

// State returns the best state among the paths, and its reason.
// A path that is up but cannot be used does not hide one that I/O waits for.
func (d *Disk) State() (nexus.State, error) {
	best, reason, unusable := nexus.Ended, errNoPath, false
	for _, p := range *d.paths.Load() {
		state, why := p.n.State()
		switch {
		case state == nexus.Running && p.drained.Load():
			state, why = nexus.Paused, errDrained
		case state == nexus.Running && p.troubled.Load():
			unusable = true
			continue
		}
		if state < best || errors.Is(reason, errNoPath) {
			best, reason = state, why
		}
	}
	if unusable && best > nexus.Paused {
		return nexus.Running, nil
	}
	return best, reason
}

// Depth returns how many commands can be outstanding on all paths that have logged in.
func (d *Disk) Depth() (depth int) {
	for _, p := range *d.paths.Load() {
		depth += p.n.Depth() * max(p.n.Channels(), 1)
	}
	return depth
}

// Channels returns the most channels that a path tries to open.
func (d *Disk) Channels() int {
	most := 1
	for _, p := range *d.paths.Load() {
		most = max(most, p.n.Config().Channels)
	}
	return most
}

// Close fails all I/O that is not in flight with [net.ErrClosed]. The nexuses stay open.
func (d *Disk) Close() { d.CloseWith(net.ErrClosed) }

// CloseWith is like [Disk.Close], with another error.
func (d *Disk) CloseWith(cause error) {
	d.holds.Add(1)
	d.mu.Lock()
	d.end(cause)
	d.signalLocked()
	d.mu.Unlock()
	d.work.Wait()
	for _, p := range *d.paths.Load() {
		p.unlisten()
	}
}

// HandOver holds all I/O back for good, and waits for the writes in flight until ctx ends.
// It reports whether no write can still land.
func (d *Disk) HandOver(ctx context.Context) (clean bool) {
	d.holds.Add(1)
	poll(ctx, func() bool { return !d.writing() })
	return d.clean()
}

func (d *Disk) writing() bool {
	for _, p := range *d.paths.Load() {
		if p.writes.Load() > 0 {
			return true
		}
	}
	return false
}

// clean looks at the doubts last, because a lost write is put among them before it stops counting as in flight.
func (d *Disk) clean() bool { return !d.writing() && countWrites(d.fence.list()) == 0 }

// stopped returns why the disk takes no I/O any more, or nil.
func (d *Disk) stopped() error {
	if err := d.Err(); err != nil {
		return err
	}
	return context.Cause(d.open)
}

// nextProgress returns a channel that is closed when a path, a check or a hold next changes.
func (d *Disk) nextProgress() <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.progress == nil {
		d.progress = make(chan struct{})
	}
	return d.progress
}

func (d *Disk) signal() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.signalLocked()
}

func (d *Disk) signalLocked() {
	if d.progress != nil {
		close(d.progress)
		d.progress = nil
	}
}

// age returns the time since the disk was made. It reads one clock, where [time.Now] reads two.
func (d *Disk) age() time.Duration { return time.Since(d.began) }

func (d *Disk) wrap(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("LUN %d: %w", d.Info().Number, err)
}
