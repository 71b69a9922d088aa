package nbd

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/support/bufpool"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// startingDisk returns a disk that takes every Start, and leaves the request to the test.
func startingDisk() *fakeDisk { return &fakeDisk{started: make(chan *aio.Request, 2*maxRequests)} }

// succeed ends a started request. A read gives the offset's low byte.
func succeed(r *aio.Request) {
	if !r.Write {
		copy(r.Data, bytes.Repeat([]byte{byte(r.Offset)}, len(r.Data)))
	}
	r.Done(nil)
}

// serveSocket runs serve on one end of a pair of sockets, and returns the other.
func serveSocket(t *testing.T, serve func(context.Context, net.Conn)) peer {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	check.NoError(t, err)
	var ends [2]net.Conn
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "socket")
		ends[i], err = net.FileConn(file)
		check.NoError(t, errors.Join(err, file.Close()))
	}
	check.NoError(t, ends[0].SetDeadline(time.Now().Add(time.Minute)))
	ctx, stop := context.WithCancel(t.Context())
	var served sync.WaitGroup
	served.Go(func() { serve(ctx, ends[1]) })
	t.Cleanup(func() {
		_ = ends[0].Close()
		served.Wait()
	})
	return peer{ends[0], t, stop}
}

// dial is a client of export 0 on a real socket.
func dial(t *testing.T, s *server) peer {
	p := serveSocket(t, s.serveClient)
	p.take(18)
	p.send(u32(3))
	p.choose("0")
	return p
}

func dialAsKernel(t *testing.T, e *Export, pool *bufpool.Bounded) peer {
	return serveSocket(t, func(ctx context.Context, conn net.Conn) { _ = ServeKernel(ctx, conn, e, pool, zerolog.Nop()) })
}

func TestOnlyReadsAndPlainWritesAreStarted(t *testing.T) {
	d := startingDisk()
	p := dial(t, socketExport(d))
	p.send(header(0, 0, 1, 'x', 3) + header(0, 1, 2, 5, 2) + "hi")
	read, write := <-d.started, <-d.started
	check.That(t, read.Driver != nil && read.Queue != write.Queue, "they are %+v and %+v", read, write)
	check.That(t, write.Write && write.Offset == 5 && string(write.Data) == "hi", "the write is %+v", write)
	succeed(write)
	p.want(answer(0, 2))
	succeed(read)
	p.want(answer(0, 1) + "xxx")

	p.send(header(1, 1, 3, 5, 2) + "hi")
	p.want(answer(0, 3))
	p.send(header(0, 1, 4, diskSize-1, 2) + "hi")
	p.want(answer(28, 4))
	check.Equal(t, len(d.started), 0)
	d.mu.Lock() // the race detector does not see that the replies came later
	defer d.mu.Unlock()
	check.DeepEqual(t, d.calls, []string{"fua hi at 5"})
}

func TestTheRestOfAStartedRequestHoldsNoOtherUp(t *testing.T) {
	d := startingDisk()
	p := dial(t, socketExport(d))
	p.send(header(0, 0, 1, 'x', 3) + header(0, 0, 2, 'y', 3))
	result := make(chan error)
	(<-d.started).Done(func() error { return <-result })
	succeed(<-d.started)
	p.want(answer(0, 2) + "yyy")
	result <- syscall.ENOSPC
	p.send(header(0, 2, 0, 0, 0))
	p.want(answer(28, 1))
	p.wantEnd()
}

func TestAWriteWaitsForAStartedOneThatItOverlaps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := startingDisk()
		p := connect(t, export(d))
		p.choose("0")
		p.send(header(0, 1, 1, 0, 3) + "old" + header(0, 1, 2, 2, 3) + "new")
		retried := make(chan error)
		(<-d.started).Done(func() error { return <-retried })
		synctest.Wait()
		check.Equal(t, len(d.started)+len(d.calls), 0)
		close(retried)
		p.take(2 * replyLen)
		check.DeepEqual(t, d.calls, []string{"write new at 2"})
	})
}

// The replies are far more than the socket holds, and more than the budget.
func TestAClientThatDoesNotReadHoldsNoOtherUp(t *testing.T) {
	const size, fit = 8 << 20, maxPayload / (8 << 20)
	d := startingDisk()
	s := socketExport(d)
	slow := dial(t, s)
	for i := range fit + 1 {
		slow.send(header(0, 0, i, i, size))
	}
	for range fit {
		succeed(<-d.started)
	}
	other := dial(t, s)
	other.send(header(0, 0, 9, 'x', 3))
	succeed(<-d.started)
	other.want(answer(0, 9) + "xxx")
	check.Equal(t, len(d.started), 0)

	for i := range fit + 1 {
		if i == fit {
			succeed(<-d.started)
		}
		slow.want(answer(0, i))
		check.Equal(t, strings.Count(slow.take(size), string(rune(i))), size)
	}
}

func TestRepliesOutlastTheEndOfTheRequests(t *testing.T) {
	d := startingDisk()
	p := dial(t, socketExport(d))
	p.send(header(0, 0, 1, 'x', 3))
	conn, _ := p.Conn.(*net.UnixConn)
	check.NoError(t, conn.CloseWrite())
	succeed(<-d.started)
	p.want(answer(0, 1) + "xxx")
	p.wantEnd()
}

func TestEachReplyHasItsGraceAtAStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := startingDisk()
		p := connect(t, export(d))
		p.choose("0")
		p.send(strings.Repeat(header(0, 0, 7, 'x', 3), 3))
		synctest.Wait()
		p.stop()
		time.Sleep(2 * shutdownGrace) // the disk's time does not count
		for range 3 {
			succeed(<-d.started)
		}
		for range 2 {
			time.Sleep(shutdownGrace - time.Second)
			p.want(answer(0, 7) + "xxx")
		}
		time.Sleep(shutdownGrace + time.Second)
		p.wantEnd()
	})
}

func TestARemovedExportSendsNoLaterResult(t *testing.T) {
	d := startingDisk()
	s := socketExport(d)
	e := s.exports.list()[0]
	p := dial(t, s)
	p.send(header(0, 0, 1, 0, 3))
	read := <-d.started
	check.DeepEqual(t, e.Users(), []int{os.Getpid()})
	s.exports.Remove(e)
	p.wantEnd()
	read.Done(func() error { return io.ErrClosedPipe })
}

func TestTheKernelGetsNoResultFromAfterTheStop(t *testing.T) {
	d := startingDisk()
	p := dialAsKernel(t, export(d).exports.list()[0], bufpool.NewBounded(1<<20))
	p.send(header(0, 0, 1, 0, 3) + header(0, 0, 2, 0, 3))
	failing, stuck := <-d.started, <-d.started
	p.stop()
	failing.Done(func() error { return io.ErrClosedPipe })
	p.wantEnd()
	succeed(stuck)
}

func TestADeviceRepliesWhileItWaitsForTheSharedPool(t *testing.T) {
	const size = 4096
	d, pool := startingDisk(), bufpool.NewBounded(4*size)
	others := pool.TryGet(2 * size)
	p := dialAsKernel(t, export(d).exports.list()[0], pool)
	p.send(header(0, 0, 1, 0, size) + header(0, 0, 2, 0, 4*size))
	succeed(<-d.started)
	p.want(answer(0, 1))
	p.take(size)
	pool.Put(others)
	succeed(<-d.started)
	p.want(answer(0, 2))
}

func TestARequestKeepsItsGoroutine(t *testing.T) {
	p := dialAsKernel(t, export(new(fakeDisk)).exports.list()[0], bufpool.NewBounded(1<<20))
	refused, reply := []byte(header(0, 99, 1, 0, 0)), make([]byte, replyLen)
	check.Equal(t, testing.AllocsPerRun(200, func() {
		_, _ = p.Write(refused)
		_, _ = io.ReadFull(p.Conn, reply)
	}), 0)
}

func TestAStartedReadAllocatesNothing(t *testing.T) {
	d := startingDisk()
	p := dialAsKernel(t, export(d).exports.list()[0], bufpool.NewBounded(1<<20))
	request, reply := []byte(header(0, 0, 1, 0, 3)), make([]byte, replyLen+3)
	check.Equal(t, testing.AllocsPerRun(200, func() {
		_, _ = p.Write(request)
		(<-d.started).Done(nil)
		_, _ = io.ReadFull(p.Conn, reply)
	}), 0)
}

func TestAReadSeesAStopWhoseWakeUpIsGone(t *testing.T) {
	result := make(chan error)
	serveSocket(t, func(ctx context.Context, conn net.Conn) {
		stopped, stop := context.WithCancel(ctx)
		stop()
		result <- func() error {
			taken, err := socketExport(new(fakeDisk)).take(conn)
			if err != nil {
				return err
			}
			defer taken.Close()
			if _, err := taken.Drive(); err != nil {
				return err
			}
			_, err = (&client{stream: taken, serving: stopped, grace: time.Hour}).Read(make([]byte, 1))
			return err
		}()
	})
	check.ErrorIs(t, <-result, context.Canceled)
}
