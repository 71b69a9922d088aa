package session_test

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/simnet"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

var portB = netip.MustParseAddr("192.0.2.12")

// array is one disk behind two target ports that know nothing of each other's channels.
// Like Linux's target, it goes on with a write whose channel has closed, and orders tasks by disk.
type array struct {
	t     *testing.T
	bed   *testbed.Bed
	file  *os.File
	tasks sync.WaitGroup

	mu        sync.Mutex
	channels  []*target.Channel
	lastWrite time.Time // when the slowest write will have landed
	swallowed map[srp.Tag]bool
	slow      time.Duration // for the next immediate write
	swallow   bool          // the next command
	fault     fault
	functions []srp.Function
	unordered bool // ORDERED counts as SIMPLE
	deaf      bool // task management goes unanswered
	dials     int
	emulated  bool // the targets delay, order and abort tasks themselves
	unmanaged bool // they refuse task management
	hosts     byte
}

const arraySize = 64 << 10

func newArray(t *testing.T, b *testbed.Bed) *array { return serveArray(t, b, target.Config{}) }

// newEmulatedArray leaves slow writes, ordering and task management to the embedded target.
func newEmulatedArray(t *testing.T, b *testbed.Bed, cfg target.Config) (a *array) {
	cfg.Delay = func(*srp.Cmd) (d time.Duration) {
		a.change(func() { d, a.slow = a.slow, 0 })
		return d
	}
	a = serveArray(t, b, cfg)
	a.emulated = true
	return a
}

func serveArray(t *testing.T, b *testbed.Bed, cfg target.Config) *array {
	file, err := os.CreateTemp(t.TempDir(), "")
	check.NoError(t, errors.Join(err, file.Truncate(arraySize)))
	disk, err := target.OpenDisk(file.Name(), target.DiskOptions{BlockSize: 512})
	check.NoError(t, err)
	a := &array{t: t, bed: b, file: file, swallowed: make(map[srp.Tag]bool)}
	t.Cleanup(func() { a.tasks.Wait(); check.NoError(t, errors.Join(disk.Close(), file.Close())) })
	cfg.Controllers, cfg.Intercept = testbed.Controllers(disk), a.intercept
	for _, addr := range []netip.Addr{testbed.TargetIP, portB} {
		served := target.Serve(b.Endpoint(addr, roce.Config{}), cfg)
		t.Cleanup(func() { _ = served.Close() })
	}
	return a
}

func (a *array) change(f func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	f()
}

func (a *array) after(d time.Duration, f func()) { a.tasks.Go(func() { time.Sleep(d); f() }) }

func (a *array) intercept(ch *target.Channel, iu []byte) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !slices.Contains(a.channels, ch) {
		a.channels = append(a.channels, ch)
	}
	c := &command{ch: ch, iu: bytes.Clone(iu)}
	if request := new(srp.TskMgmt); request.Parse(iu) == nil {
		a.functions, c.Tag = append(a.functions, request.Function), request.Tag
		if a.emulated {
			return a.unmanaged && c.respond(srp.Rsp{HasCode: true, Code: srp.ResponseUnsupported})
		}
		if a.swallowed[request.Task] || request.Function == srp.LUNReset {
			return a.deaf || c.respond(srp.Rsp{HasCode: true})
		}
		return a.deaf || c.respond(srp.Rsp{HasCode: true, Code: srp.ResponseFailed})
	}
	switch {
	case c.Parse(iu) != nil:
		return false
	case a.fault != nil && a.fault(c):
	case a.swallow:
		a.swallow, a.swallowed[c.Tag] = false, true
	case a.emulated:
		return false
	case c.Ordered && !a.unordered && time.Until(a.lastWrite) >= 0:
		a.after(time.Until(a.lastWrite)+time.Microsecond, c.execute)
	case a.slow > 0 && c.Format == srp.FormatImmediate:
		if lands := time.Now().Add(a.slow); lands.After(a.lastWrite) {
			a.lastWrite = lands
		}
		a.after(a.slow, func() {
			_, err := a.file.WriteAt(c.iu[ch.Login.ImmediateOffset:], int64(c.CDB.Extent().LBA)*512)
			check.NoError(a.t, err)
			c.respond(srp.Rsp{})
		})
		a.slow = 0
	default:
		return false
	}
	return true
}

// reset ends every channel from the target's side.
func (a *array) reset() {
	a.change(func() {
		for _, ch := range a.channels {
			ch.Abort(errors.New("reset"))
		}
		a.channels = nil
	})
}

// dialer tries the two ports in turn, from a new endpoint with a recovering session's timeout.
func (a *array) dialer(from netip.Addr) func(context.Context) (*login.Conn, error) {
	endpoint := a.bed.Endpoint(from, roce.Config{PathTimeout: defaults.Silence})
	ports := []netip.Addr{testbed.TargetIP, portB}
	return func(ctx context.Context) (*login.Conn, error) {
		ctx, cancel := context.WithTimeout(ctx, 400*time.Millisecond)
		defer cancel()
		a.change(func() { a.dials++ })
		entry := testbed.Entry
		entry.Addr.GID = ports[0].As16()
		conn, err := login.Dial(ctx, endpoint.CM(), testbed.Identity, entry, login.Config{})
		if err != nil {
			slices.Reverse(ports)
		}
		return conn, err
	}
}

// nextHost returns an address for a further initiator, from 192.0.2.3.
func (a *array) nextHost() netip.Addr {
	a.hosts++
	return netip.AddrFrom4([4]byte{192, 0, 2, 2 + a.hosts})
}

func (a *array) open(cfg session.Config, r session.Recovery) (*session.Session, *session.LUN) {
	r.Redial = a.dialer(a.nextHost())
	conn, err := r.Redial(a.t.Context())
	check.NoError(a.t, err)
	s := session.NewRecovering(conn, cfg, r)
	a.t.Cleanup(func() { _ = s.Close() })
	luns, err := s.LUNs(a.t.Context())
	check.NoError(a.t, err)
	return s, luns[0]
}

// resume takes disks over, from a new address.
func (a *array) resume(r session.Recovery, disks ...session.Info) []*session.LUN {
	r.Redial = a.dialer(a.nextHost())
	s, luns := session.Resume(disks, session.Config{}, r)
	a.t.Cleanup(func() { _ = s.Close() })
	return luns
}

// cut drops all that goes to or comes from some addresses.
func cut(addrs ...netip.Addr) simnet.Fault {
	return func(from, to netip.Addr, _ []byte) []time.Duration {
		if slices.Contains(addrs, from) || slices.Contains(addrs, to) {
			return nil
		}
		return simnet.Pass
	}
}

// holdUp delays all that goes to an address, and drops what comes from it.
func holdUp(addr netip.Addr, d time.Duration) simnet.Fault {
	return func(from, to netip.Addr, datagram []byte) []time.Duration {
		if to == addr {
			return []time.Duration{d}
		}
		return cut(addr)(from, to, datagram)
	}
}
