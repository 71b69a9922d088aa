//go:build verbs

package verbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/verbs/internal/rdma"
	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// Built says whether the program has the build tag verbs.
const Built = true

const (
	// maxRedials is our choice. It bounds stale rejections, and the one attempt without memory windows.
	maxRedials = 3
	// responderResources is the READs that we serve at once, as Linux's initiator does.
	responderResources = 4
)

// Dial connects to a service, and returns the private data of the peer's reply.
// There is room for 92 bytes of private data, of which the first must be 0, or for 56 with a [connection.PortService].
//
// A refusal is a [*connection.RejectError]. Silence, a missing path and a port that is down are
// [connection.ErrTimeout]. Too low a limit on pinned memory is a [*MemlockError].
func (d *Dialer) Dial(
	ctx context.Context, peer mad.Addr, service connection.ServiceID, private []byte,
) (*connection.Conn, []byte, error) {
	if err := checkPrivate(service, private); err != nil {
		return nil, nil, err
	}
	silence := fmt.Errorf("%w from %v in %v", connection.ErrTimeout, peer, d.cfg.Timeout)
	ctx, cancel := context.WithTimeoutCause(ctx, d.cfg.Timeout, silence)
	defer cancel()
	cfg := d.cfg
	for redials := 0; ; redials++ {
		l := newLink(peer, cfg)
		reply, err := l.open(ctx, d.local, service, private)
		if err == nil {
			d.windows.Store(l.hasWindows)
			return connection.NewConn(l), reply, nil
		}
		rej, rejected := errors.AsType[*connection.RejectError](err)
		switch {
		case redials == maxRedials:
			return nil, nil, err
		case errors.Is(err, errBind):
			cfg.NoWindows = true
		case !rejected || rej.Reason != ib.RejectStale:
			return nil, nil, err
		}
	}
}

func checkPrivate(service connection.ServiceID, private []byte) error {
	room := ib.REQPrivateLen
	if ib.IsPortService(service) {
		room -= ib.IPHeaderLen
	} else if len(private) > 0 && private[0] != 0 {
		return errors.New("the kernel sets the first byte of the private data to 0")
	}
	if len(private) > room {
		return fmt.Errorf("%d bytes of private data do not fit a REQ", len(private))
	}
	return nil
}

// open makes one attempt to connect. After an error, nothing is left open.
func (l *link) open(
	ctx context.Context, local netip.Addr, service connection.ServiceID, private []byte,
) (reply []byte, err error) {
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	l.id, err = rdma.NewID(!ib.IsPortService(service))
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoDevice, err)
	}
	defer func() {
		if err != nil {
			l.release()
			l.closeID(err)
		}
	}()
	if err := l.resolve(ctx, local, service); err != nil {
		return nil, err
	}
	if err := l.allocate(); err != nil {
		return nil, l.explainAllocation(err)
	}
	reply, err = l.connect(ctx, private)
	if err != nil {
		return nil, err
	}
	if err := l.tryWindow(ctx); err != nil {
		return nil, err
	}
	l.hasWindows = l.buffers.hasWindows()
	return reply, l.start()
}

// resolve binds the link to its port, and finds the path to the peer.
func (l *link) resolve(ctx context.Context, local netip.Addr, service connection.ServiceID) (err error) {
	source, destination := addresses(local, l.peer, service)
	// Linux misses a neighbour's answer that comes at once, and looks again only when this time is over.
	// The other half is left for the handshake.
	if err := l.id.ResolveAddress(source, destination, l.cfg.Timeout/2); err != nil {
		return explainBind(local, err)
	}
	if _, err := l.await(ctx, rdma.AddressResolved); err != nil {
		return err
	}
	l.port = l.id.Port()
	if l.port.IsLeaving() {
		return errRemoved
	}
	l.isIWARP = l.port.IsIWARP()
	state, err := l.port.State()
	if err != nil {
		return err
	}
	if !state.Active {
		return errPortDown
	}
	l.lid = state.LID
	// The adapter tries 8 times. Without the option it keeps the path's timer, and only notices silence later.
	_ = l.id.SetACKTimeout(ib.TimeoutAtLeast(l.cfg.PathTimeout / (2 * (defaults.RetryCount + 1))))
	if err := l.id.ResolveRoute(l.cfg.Timeout); err != nil {
		return errNoRoute(l.peer, err)
	}
	_, err = l.await(ctx, rdma.RouteResolved)
	return err
}

func addresses(local netip.Addr, peer mad.Addr, service connection.ServiceID) (source, destination *rdma.Address) {
	if !ib.IsPortService(service) {
		pkey := cmp.Or(peer.PKey, ib.DefaultPKey)
		return rdma.IBAddress(local.As16(), pkey, 0), rdma.IBAddress(peer.GID, pkey, service)
	}
	zone, _ := strconv.Atoi(local.Zone())
	if named, err := net.InterfaceByName(local.Zone()); err == nil {
		zone = named.Index
	}
	return rdma.IPAddress(local.As16(), 0, zone), rdma.IPAddress(peer.GID, uint16(service), zone)
}

// explainBind tells an adapter that may not be used from one that is not there now, and may come back.
func explainBind(local netip.Addr, err error) error {
	switch {
	case errors.Is(err, fs.ErrPermission), errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%w: %w", ErrNoDevice, err)
	case errors.Is(err, unix.ENODEV), errors.Is(err, unix.EADDRNOTAVAIL):
		return fmt.Errorf("%w: no adapter has the address %v: %w", connection.ErrTimeout, local, err)
	}
	return err
}

func errNoRoute(peer mad.Addr, cause error) error {
	return fmt.Errorf("%w from %v: the kernel finds no path to it: %w", connection.ErrTimeout, peer, cause)
}

// explainAllocation blames the memlock limit for a lack of memory, if that is too low.
func (l *link) explainAllocation(err error) error {
	if !errors.Is(err, unix.ENOMEM) && !errors.Is(err, fs.ErrPermission) { // the latter with a limit of 0
		return err
	}
	l.release() // so that its part is not counted twice
	return cmp.Or(checkLimit(l.cfg.Pinned()), err)
}

func (l *link) connect(ctx context.Context, private []byte) (reply []byte, err error) {
	if err := l.id.Connect(private, uint8(min(l.abilities.Reads, responderResources)), defaults.RetryCount); err != nil {
		return nil, errNoRoute(l.peer, err)
	}
	return l.await(ctx, rdma.Established)
}

// await waits for the event that ends a step of the handshake, and returns its private data.
func (l *link) await(ctx context.Context, want rdma.EventKind) ([]byte, error) {
	stop := wakeAfter(ctx, l.id.Waiter)
	defer stop()
	e, err := l.id.NextEvent()
	switch {
	case errors.Is(err, rdma.ErrWoken):
		return nil, context.Cause(ctx)
	case err != nil:
		return nil, err
	}
	switch e.Kind {
	case want:
		return e.Private, nil
	case rdma.Rejected:
		return nil, l.rejection(e)
	case rdma.AddressError, rdma.RouteError:
		if e.Errno == unix.EPERM { // librdmacm's own status, whatever the cause
			return nil, fmt.Errorf("%w: its device is missing or may not be used, or its library is missing", ErrNoDevice)
		}
		return nil, errNoRoute(l.peer, e.Errno)
	case rdma.DeviceRemoved:
		return nil, errRemoved
	default:
		return nil, fmt.Errorf("%w from %v: %v: %w", connection.ErrTimeout, l.peer, e.Kind, e.Errno)
	}
}

// rejection gives iWARP's refusals, which have no reason, the one that InfiniBand would have.
func (l *link) rejection(e rdma.Event) error {
	rej := &connection.RejectError{Reason: e.Reason, Private: e.Private}
	switch {
	case !l.isIWARP:
	case len(e.Private) > 0:
		rej.Reason = ib.RejectConsumer
	case e.Errno == unix.ECONNREFUSED:
		rej.Reason = ib.RejectInvalidServiceID
	default:
		return fmt.Errorf("%w from %v: %w", connection.ErrTimeout, l.peer, e.Errno)
	}
	return rej
}

// wakeAfter makes w's waits fail once ctx has ended, until stop is called.
func wakeAfter(ctx context.Context, w *rdma.Waiter) (stop func()) {
	var waking sync.WaitGroup
	waking.Add(1)
	cancel := context.AfterFunc(ctx, func() {
		defer waking.Done()
		w.Wake()
	})
	return func() {
		started := !cancel()
		if started {
			waking.Wait()
			w.SetDeadline(time.Time{})
		}
	}
}
