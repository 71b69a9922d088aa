package session_test

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/testutil/volatile"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/session"
)

// lossySocket drops all that it is given to send, once muted is set.
type lossySocket struct {
	net.PacketConn
	muted atomic.Bool
}

func (s *lossySocket) WriteTo(b []byte, addr net.Addr) (int, error) {
	if s.muted.Load() {
		return len(b), nil
	}
	return s.PacketConn.WriteTo(b, addr)
}

// loopbackPort is a target port on a real UDP socket.
type loopbackPort struct {
	addr   netip.Addr
	socket *lossySocket
	served *target.Target
	// holding makes the port keep the next write without an answer, and then signal held.
	holding atomic.Bool
	held    chan struct{}
}

func (p *loopbackPort) start(t *testing.T, disk *volatile.Disk) {
	t.Helper()
	udp, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(p.addr, ib.RoCEPort)))
	check.NoError(t, err)
	socket := &lossySocket{PacketConn: udp}
	brief := connection.Config{Timeout: 20 * time.Millisecond} // a muted port gets no answer to its disconnect
	endpoint, err := roce.New(socket, testbed.Identity.GUID, roce.Config{CM: brief})
	check.NoError(t, err)
	cfg := target.Config{Controllers: testbed.Controllers(disk.Disk), Amend: disk.Completed, Intercept: p.intercept}
	served := target.Serve(endpoint, cfg)
	t.Cleanup(func() { _ = served.Close() })
	p.socket, p.served = socket, served
}

func (p *loopbackPort) intercept(_ *target.Channel, iu []byte) bool {
	var cmd srp.Cmd
	if cmd.Parse(iu) != nil || cmd.CDB.Opcode() != scsi.OpWrite10 || !p.holding.Swap(false) {
		return false
	}
	p.held <- struct{}{}
	return true
}

// await waits for a signal, or fails the test when ctx ends.
func await(ctx context.Context, t *testing.T, signal <-chan struct{}) {
	t.Helper()
	select {
	case <-signal:
	case <-ctx.Done():
		t.Fatal(context.Cause(ctx))
	}
}

// This runs in real time, on real sockets. The port in use fails with a write in flight:
// first silently, and then by disconnecting.
func TestFailoverOnLoopback(t *testing.T) {
	limited, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	ctx, fail := context.WithCancelCause(limited)
	defer fail(nil)

	disk := volatile.New(t)
	writers := newWriters(disk, 1)
	var ports [2]*loopbackPort
	for i := range ports {
		ports[i] = &loopbackPort{addr: loopbackAddr(), held: make(chan struct{}, 1)}
		ports[i].start(t, disk)
	}
	endpoint, err := roce.Open(loopbackAddr(), roce.Config{PathTimeout: time.Second})
	check.NoError(t, err)
	defer endpoint.Close()
	recovery := session.Recovery{PacketLifetime: 100 * time.Millisecond}
	dialer := useRedialler(&recovery, dialPorts(endpoint, ports[0].addr, ports[1].addr))
	conn, err := recovery.Redial(ctx)
	check.NoError(t, err)
	s := session.NewRecovering(conn, session.Config{}, recovery)
	var running sync.WaitGroup
	defer running.Wait()
	defer s.Close()
	luns, err := s.LUNs(ctx)
	check.NoError(t, err)

	stop := make(chan struct{})
	steps := make([]chan struct{}, len(writers))
	for i, w := range writers {
		steps[i] = make(chan struct{}, 1)
		running.Go(func() {
			if err := workUntil(stop, w, luns[0], steps[i]); err != nil {
				fail(err)
			}
		})
	}
	awaitProgress := func() {
		for range 50 {
			for _, step := range steps {
				await(ctx, t, step)
			}
		}
	}

	for _, silently := range []bool{true, false} {
		awaitProgress()
		active := holdOneWrite(ctx, t, ports)
		ports[active].socket.muted.Store(silently)
		_ = ports[active].served.Close() // a muted port cannot confirm its disconnect
		awaitProgress()
		check.Equal(t, dialer.Active(), 1-active)
		ports[active].start(t, disk)
	}

	close(stop)
	running.Wait()
	check.NoError(t, context.Cause(ctx))
	for _, w := range writers {
		check.NoError(t, w.sync(luns[0]))
	}
	check.That(t, s.Stats().Reconnects >= 2, "got %+v", s.Stats())
}

// holdOneWrite returns the index of the port that has received the next write, and left it unanswered.
func holdOneWrite(ctx context.Context, t *testing.T, ports [2]*loopbackPort) int {
	t.Helper()
	for _, p := range ports {
		p.holding.Store(true)
		defer p.holding.Store(false)
	}
	select {
	case <-ports[0].held:
		return 0
	case <-ports[1].held:
		return 1
	case <-ctx.Done():
		t.Fatal(context.Cause(ctx))
		return 0
	}
}

// workUntil runs a writer without pauses until stop is closed or a step fails. It signals each step, if there is room.
func workUntil(stop <-chan struct{}, w *writer, lun *session.LUN, stepped chan<- struct{}) error {
	for {
		if err := w.step(lun); err != nil {
			return err
		}
		select {
		case <-stop:
			return nil
		default:
		}
		select {
		case stepped <- struct{}{}:
		default:
		}
	}
}
