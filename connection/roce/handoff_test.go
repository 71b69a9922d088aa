package roce_test

import (
	"net/netip"
	"os"
	"sync"
	"syscall"
	"testing"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// echoed is a connection whose peer returns each message.
type echoed struct {
	*connection.Conn
	answers chan struct{}
}

func newEchoed(t *testing.T, from *roce.Endpoint) echoed {
	t.Helper()
	to, addr := openLoopback(t, roce.Config{})
	active, passive := connect(t, from, to, addr)
	passive.Receive(func(message []byte) { _ = passive.Send(message, nil) }) // a failure leaves the test waiting
	e := echoed{active, make(chan struct{}, 1)}
	active.Receive(func([]byte) { e.answers <- struct{}{} })
	return e
}

func newDriver(t *testing.T) *aio.Driver {
	t.Helper()
	silent, other, err := os.Pipe()
	check.NoError(t, err)
	d, err := aio.NewDriver(int(silent.Fd()))
	check.NoError(t, err)
	t.Cleanup(func() {
		check.NoError(t, d.Close())
		_ = silent.Close()
		_ = other.Close()
	})
	return d
}

// drive sends a message through d, and waits there for the answer.
func (e echoed) drive(d *aio.Driver) error {
	var waking sync.WaitGroup
	defer waking.Wait()
	answered := make(chan struct{})
	waking.Go(func() {
		select {
		case <-e.answers:
		case <-e.Done():
		}
		close(answered)
		d.Wake()
	})
	e.Drive(d)
	err := e.Send(nil, nil)
	for err == nil {
		err = d.Wait()
		select {
		case <-answered:
			return e.Err()
		default:
		}
	}
	return err
}

func TestDriversShareAPort(t *testing.T) {
	own, _ := openLoopback(t, roce.Config{})
	errs := make(chan error)
	for range 3 {
		e := newEchoed(t, own)
		d := newDriver(t)
		go func() {
			var err error
			for i := 0; i < 500 && err == nil; i++ {
				err = e.drive(d)
			}
			errs <- err
		}()
	}
	for range 3 {
		check.NoError(t, <-errs)
	}
}

func TestAStuckDriverLosesThePort(t *testing.T) {
	far, _ := openLoopback(t, roce.Config{})
	near, addr := openLoopback(t, roce.Config{})
	check.NoError(t, newEchoed(t, near).drive(newDriver(t)))
	active, passive := connect(t, far, near, addr)
	wantRDMA(t, active, passive, 1<<20)
}

func TestAPolledPortIsFreeWhenClosed(t *testing.T) {
	addr, err := roce.Source(netip.MustParseAddr("127.0.0.1"))
	check.NoError(t, err)
	d := newDriver(t)
	for range 3 {
		own, err := roce.Open(addr, roce.Config{})
		check.NoError(t, err)
		check.NoError(t, newEchoed(t, own).drive(d))
		_, err = roce.Open(addr, roce.Config{})
		check.ErrorIs(t, err, syscall.EADDRINUSE)
		check.NoError(t, own.Close())
	}
}

// A peer without a handler is not ready, so only a deadline makes the message go again.
func TestDeadlinesPassUnderADriver(t *testing.T) {
	for _, name := range []string{"working", "stuck"} {
		t.Run(name, func(t *testing.T) {
			own, _ := openLoopback(t, roce.Config{})
			far, addr := openLoopback(t, roce.Config{})
			active, passive := connect(t, own, far, addr)
			d := newDriver(t)
			step := func() {
				active.Drive(d) // which keeps the driver busy
				d.Wake()
				check.NoError(t, d.Wait())
			}
			active.Drive(d)
			check.NoError(t, active.Send(nil, nil))
			for own.Stats().Retransmitted == 0 {
				step()
			}
			arrived := make(chan struct{}, 1)
			passive.Receive(func([]byte) { arrived <- struct{}{} })
			for name == "working" && len(arrived) == 0 {
				step()
			}
			<-arrived
		})
	}
}
