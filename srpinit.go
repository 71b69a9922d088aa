// Package srpinit opens the disks of SRP (SCSI RDMA Protocol) targets in the calling process.
//
// [Open] logs in to targets, and [Client.Disks] returns their disks. A [Disk] is an [io.ReaderAt] and an
// [io.WriterAt]. It uses all its paths. When the last one fails, its I/O waits while srpinit logs in again.
//
// The package speaks RoCEv2 on an ordinary network interface, and needs no root. In a program that is built with
// cgo and the tag verbs, it also uses InfiniBand, RoCE and iWARP adapters. There, only discovery needs root.
// It starts no process, needs no daemon, and reads no config file or SRPINIT_* variable. It leaves signals,
// GOMAXPROCS and the garbage collector as they are. It locks no memory but an adapter's buffers.
//
// Every error but [io.EOF] is an [*Error].
package srpinit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/inprocess"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/session"
)

// Config adjusts [Open]. Its zero value is ready for use. Later releases may add fields.
type Config struct {
	// LUNs limits the client to the disks with these numbers. None means all.
	LUNs []uint64
	// Tunables is KEY=VALUE items, as the command line's --set takes them, such as "initiator_ext=1" or
	// "recovery.limit=30s". docs/configuration.md lists them. Those for the kernel and the daemon have no effect.
	Tunables []string
	// Join vouches that LUNs with one WWID are one disk, even behind different IOC GUIDs or LUN numbers.
	// Never set it if one may be a clone of another: writes would be scattered over both.
	Join bool
	// Logger is told of lost paths, reconnects and warnings. If it is nil, nothing is logged.
	Logger *slog.Logger
}

// Client is the sessions to some targets. It is safe for concurrent use.
type Client struct {
	group   *inprocess.Group
	timeout time.Duration
	// unreached says why some targets or services have no session.
	unreached []error

	closed atomic.Bool
	close  func() error

	// scanning is held by a call of Disks, so that a LUN is opened only once. It has capacity 1, and guards disks.
	scanning chan struct{}
	// disks has, for each session, the last disk that was seen at each LUN.
	disks map[*user.Session]map[uint64]*Disk
}

// Open logs in to every SRP service of the targets. Each is a TARGET as the command line takes it, such as
// "192.0.2.2:5555". A disk that several of them lead to is one [Disk], which uses all those paths.
//
// A login evicts any session that has the same port IDs. So Open first claims them. It fails with [ErrInUse] if
// another Client, a srpinit process in this network namespace or a kernel session has them, or may have them.
//
// Open succeeds if it finds at least one disk, and [Client.Disks] then reports what is missing. Otherwise it returns
// a nil Client, and leaves nothing open.
//
// ctx and the tunable timeout (90 s) limit only this call. The client lasts until [Client.Close].
func Open(ctx context.Context, targets []string, cfg Config) (*Client, error) {
	if len(targets) == 0 {
		err := errors.New("no target is named")
		return nil, newError(errcode.Wrap(errcode.BadInput, err, "Name one, such as 192.0.2.2:5555."))
	}
	parsed, err := resolve.ParseTargets(targets)
	if err != nil {
		return nil, newError(err)
	}
	tunables, err := config.Load(config.Sources{Set: cfg.Tunables, NoEnvironment: true})
	if err != nil {
		return nil, newError(errcode.Wrap(errcode.BadInput, err, "Correct Config.Tunables."))
	}
	if ctx.Err() != nil {
		return nil, contextError(ctx, nil)
	}
	log := newLog(cfg.Logger)
	for _, warning := range tunables.Warnings {
		log.Warn().Msg(warning)
	}

	group, err := inprocess.Open(ctx, parsed, tunables, inprocess.Options{
		Resolve: resolve.Options{LUNs: slices.Clone(cfg.LUNs)},
		Recover: true, Persist: true, SpareUnknown: true, Join: cfg.Join, Log: log,
	})
	if err != nil {
		return nil, newError(err)
	}
	// A deadline that a silent target has used up must not cost the disks of the others. A cancellation does.
	if len(group.Sessions) == 0 || errors.Is(ctx.Err(), context.Canceled) {
		_ = group.Close() // the reason for closing is the one to report
		return nil, contextError(ctx, group.Failures)
	}
	return newClient(group, tunables.Timeout), nil
}

func newClient(group *inprocess.Group, timeout time.Duration) *Client {
	c := &Client{group: group, timeout: timeout, scanning: make(chan struct{}, 1)}
	c.disks = make(map[*user.Session]map[uint64]*Disk)
	c.close = sync.OnceValue(group.Close)
	c.unreached = slices.Clone(group.Failures)
	for _, s := range group.Sessions {
		// Each call of Disks tries a missing LUN again, and reports it afresh.
		c.unreached = slices.DeleteFunc(c.unreached, func(err error) bool { return slices.Contains(s.Missing, err) })
		c.disks[s] = make(map[uint64]*Disk)
		for _, lun := range s.Disks {
			c.remember(s, lun)
		}
	}
	return c
}

// Disks asks the targets for their disks. It returns them in the order of the targets, and then of their LUNs.
//
// Call it again to find disks that have been added or have grown. A disk that is still there keeps its [*Disk].
// If another disk has taken its LUN, that gets a new one.
//
// If a LUN cannot be opened, or [Open] could not log in to a target, Disks returns the other disks together with an
// error that matches [ErrPartial]. It tries such a LUN again on each call. A silent target is asked again at
// intervals, but only to become a further path to the disks that the client has.
//
// While a session has no path, Disks waits until ctx ends or the tunable timeout passes. Neither affects the disks.
func (c *Client) Disks(ctx context.Context) ([]*Disk, error) {
	if c.closed.Load() {
		return nil, newError(fmt.Errorf("list disks: %w", net.ErrClosed))
	}
	limited, cancel := errcode.WithTimeout(ctx, c.timeout)
	defer cancel()
	select {
	case c.scanning <- struct{}{}:
		defer func() { <-c.scanning }()
	case <-limited.Done():
		return nil, contextError(ctx, []error{fmt.Errorf("wait for another scan: %w", context.Cause(limited))})
	}
	results := fanout.Map(resolve.ParallelHosts, c.group.Sessions, func(s *user.Session) scanResult {
		return c.scan(limited, s)
	})
	var disks []*Disk
	failures := slices.DeleteFunc(slices.Clone(c.unreached), c.hasBecomePath)
	for _, r := range results {
		disks = append(disks, r.disks...)
		failures = append(failures, r.failures...)
	}
	if len(failures) == 0 {
		return disks, nil
	}
	err := contextError(ctx, failures)
	err.partial = len(disks) > 0
	return disks, err
}

// hasBecomePath reports whether a failure is that of an address which a session has gained since.
func (c *Client) hasBecomePath(failure error) bool {
	silent, ok := errors.AsType[*user.SilentError](failure)
	return ok && slices.ContainsFunc(c.group.Sessions, func(s *user.Session) bool { return silent.Reached(s.Nexus()) })
}

type scanResult struct {
	disks    []*Disk
	failures []error
}

// scan returns the disks of one session.
func (c *Client) scan(ctx context.Context, s *user.Session) (r scanResult) {
	infos, failures := s.Find(ctx, s.Nexus().LUNs)
	if len(failures) == 0 {
		failures = s.CheckWanted(infos)
	}
	var fresh []session.Info
	for _, info := range infos {
		d := c.known(ctx, s, info)
		if d == nil {
			fresh = append(fresh, info)
			continue
		}
		r.disks = append(r.disks, d)
		if d.Size() == info.Size && d.lun.WriteErr() == nil {
			continue
		}
		if err := d.lun.Refresh(ctx); err != nil {
			failures = append(failures, fmt.Errorf("refresh LUN %d: %w", d.LUN(), err))
		}
	}
	opened, unopened := s.OpenDisks(ctx, fresh)
	for _, lun := range opened {
		r.disks = append(r.disks, c.remember(s, lun))
	}
	slices.SortFunc(r.disks, func(a, b *Disk) int { return cmp.Compare(a.LUN(), b.LUN()) })
	for _, err := range slices.Concat(failures, unopened) {
		r.failures = append(r.failures, fmt.Errorf("%v: %w", s.Nexus(), err))
	}
	return r
}

// known returns the Disk of an earlier scan if that is still the disk which this one has found, and otherwise nil.
func (c *Client) known(ctx context.Context, s *user.Session, found session.Info) *Disk {
	d := c.disks[s][found.Number]
	if d == nil {
		return nil
	}
	if d.WWID() != found.WWID || d.BlockSize() != found.BlockSize || d.Size() > found.Size {
		_ = d.lun.Refresh(ctx) // Err then says whether it is another disk, or only one of its paths that leads astray
	}
	if d.lun.Err() != nil {
		return nil
	}
	return d
}

func (c *Client) remember(s *user.Session, lun *user.Disk) *Disk {
	d := &Disk{session: s, lun: lun}
	c.disks[s][d.LUN()] = d
	return d
}

// Close logs out, releases the port IDs, and waits for the client's goroutines. It does not flush: see [Disk.Sync].
//
// Waiting calls and later calls of the client and its disks fail with [net.ErrClosed]. Close returns an error if a
// reachable target did not confirm the logout, and the client is closed all the same. A second call does nothing,
// and has the same result.
func (c *Client) Close() error {
	c.closed.Store(true)
	if err := c.close(); err != nil {
		failure := newError(err)
		failure.retryable = false
		return failure
	}
	return nil
}
