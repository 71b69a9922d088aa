package simulation

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/reservation/ondisk"
	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/login"
)

var (
	hostIP     = netip.MustParseAddr("192.0.2.3")
	errDrained = errors.New("the path is drained")
	errNew     = errors.New("the path has not logged in yet")
)

// host is one life of the process that has the disk. It uses the disk and its paths as the daemon does.
type host struct {
	*world
	socket      net.PacketConn
	endpoint    *roce.Endpoint
	group       nexus.Group
	disk        *disk.Disk
	reservation *ondisk.Disk
	routes      []*route
	// indexes has the number of the path of each *nexus.Nexus.
	indexes sync.Map

	// alive ends when the process stops, after which its calls may fail.
	alive context.Context //nolint:containedctx // that of the process
	stop  context.CancelFunc
	// returned tells confirm that a path has logged in.
	returned chan struct{}
	running  sync.WaitGroup
}

// route is one path of the host. Only the schedule's goroutine changes it.
type route struct {
	// nexus and path are nil while the path is removed.
	nexus   *nexus.Nexus
	path    *disk.Path
	drained atomic.Bool
}

func newHost(w *world) *host {
	h := &host{world: w, socket: w.bed.Listen(hostIP), returned: make(chan struct{}, 1)}
	h.alive, h.stop = context.WithCancel(context.Background())
	var err error
	h.endpoint, err = roce.New(h.socket, testbed.Identity.GUID, roce.Config{PathTimeout: defaults.Silence})
	check.NoError(w.t, err)
	for range w.Paths {
		h.routes = append(h.routes, new(route))
	}
	return h
}

// logIn makes the first host.
func logIn(w *world) *host {
	h := newHost(w)
	first, err := nexus.Open(h.alive, h.nexusConfig(0))
	check.NoError(w.t, err)
	found, err := disk.Scan(h.alive, first, h.diskConfig())
	check.NoError(w.t, err)
	check.NoError(w.t, found[0].Err)
	h.use(disk.New(found[0].Info, h.diskConfig()))
	h.join(0, first)
	for i := 1; i < w.Paths; i++ {
		h.add(i)
	}
	check.NoError(w.t, h.disk.Confirm(h.alive))
	h.running.Go(h.confirm)
	return h
}

// takeOver makes the successor of a host that has ended.
func takeOver(w *world, info disk.Info, clean bool) *host {
	h := newHost(w)
	start, inDoubt := nexus.Start, 0
	if !clean && w.Paths > 1 {
		start = nexus.TakeOver
	}
	if !clean && !w.noDoubt {
		inDoubt = w.QueueDepth * w.Channels * w.Paths
	}
	h.use(disk.Resume(info, h.diskConfig(), inDoubt, h.packetLifetime()))
	for i := range w.Paths {
		h.join(i, start(h.nexusConfig(i), errNew))
	}
	h.running.Go(h.confirm)
	return h
}

func (h *host) use(d *disk.Disk) {
	h.disk = d
	if h.cluster {
		h.guardRegistration()
	}
}

func (h *host) packetLifetime() time.Duration {
	if h.noWait {
		return time.Nanosecond
	}
	return lifetime
}

func (h *host) diskConfig() disk.Config {
	return disk.Config{
		MaxTransfer: h.MaxTransfer, WriteThrough: h.WriteThrough, Policy: h.Policy, Activate: true,
		NotifyPath: func(p *disk.Path) {
			if problem := p.Status().Problem; problem != nil {
				h.log.event("  path %d is refused: %v", h.indexOf(p.Nexus()), problem)
			}
		},
	}
}

func (h *host) nexusConfig(i int) nexus.Config {
	cfg := nexus.Config{
		Dial: func(ctx context.Context, further bool) (*login.Conn, error) {
			if h.routes[i].drained.Load() {
				return nil, errDrained
			}
			options := login.Config{Multichannel: further, NoImmediateData: !h.Immediate}
			conn, err := login.Dial(ctx, h.endpoint.CM(), testbed.Identity, h.entry(i), options)
			h.log.detail("path %d logs in, further %t: %v", i, further, err)
			return conn, err
		},
		Channels: h.Channels, QueueDepth: h.QueueDepth, CommandTimeout: commandTimeout,
		Recovery: &nexus.Recovery{
			Limit: h.Limit, Persist: true,
			PacketLifetime: h.packetLifetime(), AbortTimeout: time.Second, LUNReset: h.lunReset,
			Notify: func(state nexus.State, why error) { h.notify(i, state, why) },
		},
	}
	if h.Topology != ownIDs {
		cfg.Group = &h.group
	}
	return cfg
}

func (h *host) notify(i int, state nexus.State, why error) {
	h.log.event("  path %d is %v: %v", i, state, why)
	if state != nexus.Running {
		return
	}
	select {
	case h.returned <- struct{}{}:
	default:
	}
}

// confirm checks the paths that have logged in, until the host stops.
func (h *host) confirm() {
	for {
		select {
		case <-h.returned:
			err := h.disk.Confirm(h.alive)
			h.log.detail("Confirm: %v", err)
		case <-h.alive.Done():
			return
		}
	}
}

func (h *host) join(i int, n *nexus.Nexus) {
	h.indexes.Store(n, i)
	path, err := h.disk.AddPath(n, 0)
	check.NoError(h.t, err)
	h.routes[i].nexus, h.routes[i].path = n, path
}

func (h *host) indexOf(n *nexus.Nexus) int {
	value, _ := h.indexes.Load(n)
	i, _ := value.(int)
	return i
}

// add starts a path that is removed, or ends its drain.
func (h *host) add(i int) {
	r := h.routes[i]
	r.drained.Store(false)
	if r.path != nil {
		r.path.Undrain()
		return
	}
	h.join(i, nexus.Start(h.nexusConfig(i), errNew))
}

// drain takes a path out of use, as with --force, and then perhaps removes it. It leaves the last path alone.
func (h *host) drain(i int, remove bool) {
	r, inUse := h.routes[i], 0
	for _, each := range h.routes {
		if !each.drained.Load() {
			inUse++
		}
	}
	if r.drained.Load() || inUse == 1 {
		return
	}
	ctx, cancel := context.WithTimeout(h.alive, time.Second)
	defer cancel()
	err := r.path.Drain(ctx)
	h.log.event("  path %d is drained: %v", i, err)
	r.drained.Store(true)
	if !remove {
		r.nexus.Disconnect(errDrained)
		return
	}
	h.disk.RemovePath(r.path)
	h.closeNexus(r.nexus)
	r.nexus, r.path = nil, nil
}

func (h *host) closeNexus(n *nexus.Nexus) {
	_ = n.Close() // the path may be cut
	stats := n.Stats()
	h.counts.reconnects.Add(stats.Reconnects)
	h.counts.aborts.Add(stats.Aborts)
}

// kill ends the process, which sends nothing more.
func (h *host) kill() {
	h.stop()
	check.NoError(h.t, h.socket.Close())
	h.close()
}

// handOver ends the process in order, and reports whether it leaves no write in doubt.
func (h *host) handOver() (clean bool) {
	h.stop()
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	clean = h.disk.HandOver(ctx)
	h.close()
	return clean
}

func (h *host) close() {
	h.stop()
	var closing sync.WaitGroup
	closing.Go(h.disk.Close)
	for _, r := range h.routes {
		if r.nexus != nil {
			closing.Go(func() { h.closeNexus(r.nexus) })
		}
	}
	closing.Wait()
	h.running.Wait()
	_ = h.endpoint.Close() // its socket may be closed
}
