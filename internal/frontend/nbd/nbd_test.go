package nbd

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/rs/zerolog"
	"go.uber.org/goleak"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/linux/unixsock"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const diskSize = 64 << 20

// fakeDisk records its calls. A read gives the offset's low byte. Reads and plain writes wait for gate, if it is set.
type fakeDisk struct {
	gate   chan struct{}
	err    error
	limits disk.Limits
	// started, if set, gets the request of each Start. Otherwise Start refuses.
	started chan *aio.Request

	mu    sync.Mutex
	calls []string
}

func (d *fakeDisk) record(format string, args ...any) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.calls = append(d.calls, fmt.Sprintf(format, args...))
	return d.err
}

func (d *fakeDisk) Start(r *aio.Request) bool {
	if d.started == nil {
		return false
	}
	d.started <- r
	return true
}

func (d *fakeDisk) ReadAt(p []byte, offset int64) (int, error) {
	err := d.record("read %d at %d", len(p), offset)
	if d.gate != nil {
		<-d.gate
	}
	return copy(p, bytes.Repeat([]byte{byte(offset)}, len(p))), err
}

func (d *fakeDisk) WriteAt(p []byte, at int64) (int, error) {
	if d.gate != nil {
		<-d.gate
	}
	return len(p), d.record("write %s at %d", p, at)
}

func (d *fakeDisk) WriteAtFUA(p []byte, at int64) (int, error) {
	return len(p), d.record("fua %s at %d", p, at)
}
func (d *fakeDisk) Sync() error               { return d.record("sync") }
func (d *fakeDisk) Discard(at, n int64) error { return d.record("discard %d at %d", n, at) }

func (d *fakeDisk) Limits() disk.Limits { return d.limits }

func (d *fakeDisk) WriteZeroes(at, n int64, unmap bool) error {
	return d.record("zero %d at %d unmap %v", n, at, unmap)
}

func TestLimitsAreOffered(t *testing.T) {
	for limits, want := range map[disk.Limits]struct {
		flags     string
		preferred int
	}{
		{PhysicalBlockSize: 16384, MinimalTransfer: 3 << 16, WriteZeroes: true}: {"\x01\x6d", 16384},
		{PhysicalBlockSize: 4096, MinimalTransfer: 1 << 16}:                     {"\x01\x2d", 1 << 16},
	} {
		p := connect(t, export(&fakeDisk{limits: limits}))
		p.option(6, u32(1)+"0\x00\x00")
		p.wantReply(6, 3, "\x00\x00"+u64(diskSize)+want.flags)
		p.wantReply(6, 3, "\x00\x010")
		p.wantReply(6, 3, "\x00\x03"+u32(1)+u32(want.preferred)+u32(32<<20))
		p.wantReply(6, 1, "")
	}
}

// peer is a client that spells the protocol out.
type peer struct {
	net.Conn
	t    *testing.T
	stop context.CancelFunc
}

// export returns a server for pipes.
func export(d *fakeDisk) *server {
	s := socketExport(d)
	s.take = takePipe
	return s
}

func socketExport(d *fakeDisk) *server {
	return newServer(&Catalog{exports: []*Export{
		{Names: []string{"0", "alias"}, Disk: d, Size: diskSize, BlockSize: 512, Trim: true},
		{Names: []string{"1"}, Disk: d, Size: diskSize, BlockSize: 8192, ReadOnly: true},
	}}, zerolog.Nop())
}

func connect(t *testing.T, s *server) peer {
	near, far := net.Pipe()
	ctx, stop := context.WithCancel(context.Background())
	var served sync.WaitGroup
	served.Go(func() { s.serveClient(ctx, far) })
	t.Cleanup(func() {
		stop()
		_ = near.Close()
		served.Wait()
	})
	p := peer{near, t, stop}
	p.want("NBDMAGICIHAVEOPT\x00\x03")
	p.send("\x00\x00\x00\x03")
	return p
}

func (p peer) send(s string) {
	p.t.Helper()
	_, err := io.WriteString(p, s)
	check.NoError(p.t, err)
}

func (p peer) take(n int) string {
	p.t.Helper()
	b := make([]byte, n)
	_, err := io.ReadFull(p, b)
	check.NoError(p.t, err)
	return string(b)
}

func (p peer) want(s string) {
	p.t.Helper()
	check.DeepEqual(p.t, p.take(len(s)), s)
}

func (p peer) wantEnd() {
	p.t.Helper()
	_, err := p.Read(make([]byte, 1))
	check.ErrorIs(p.t, err, io.EOF)
}

func u32(n int) string { return string(be.AppendUint32(nil, uint32(n))) }
func u64(n int) string { return string(be.AppendUint64(nil, uint64(n))) }

func (p peer) option(n int, data string) { p.send("IHAVEOPT" + u32(n) + u32(len(data)) + data) }

func (p peer) wantReply(option, kind int, data string) {
	p.t.Helper()
	p.want("\x00\x03\xe8\x89\x04\x55\x65\xa9" + u32(option) + u32(kind) + u32(len(data)) + data)
}

func (p peer) choose(name string) {
	p.option(1, name)
	p.take(10)
}

func header(flags, command, cookie, offset, length int) string {
	return "\x25\x60\x95\x13" + u32(flags<<16|command) + u64(cookie) + u64(offset) + u32(length)
}

func answer(errno, cookie int) string { return "\x67\x44\x66\x98" + u32(errno) + u64(cookie) }

func TestHandshake(t *testing.T) {
	p := connect(t, export(new(fakeDisk)))
	p.option(8, "")
	p.wantReply(8, 1<<31+1, "")
	p.option(3, "")
	p.wantReply(3, 2, u32(1)+"0")
	p.wantReply(3, 2, u32(1)+"1")
	p.wantReply(3, 1, "")
	p.option(7, u32(9)+"0\x00\x00")
	p.wantReply(7, 1<<31+3, "")
	p.option(7, u32(0)+"\x00\x00")
	p.wantReply(7, 1<<31+6, `no export is named ""; there are: 0, 1`)
	for _, tc := range []struct {
		option             int
		asked, name, flags string
		preferred          int
	}{{6, "1", "1", "\x01\x0f", 8192}, {7, "alias", "0", "\x01\x2d", 4096}} {
		p.option(tc.option, u32(len(tc.asked))+tc.asked+"\x00\x00")
		p.wantReply(tc.option, 3, "\x00\x00"+u64(diskSize)+tc.flags)
		p.wantReply(tc.option, 3, "\x00\x01"+tc.name)
		p.wantReply(tc.option, 3, "\x00\x03"+u32(1)+u32(tc.preferred)+u32(32<<20))
		p.wantReply(tc.option, 1, "")
	}
	p.send(header(0, 2, 0, 0, 0))
	p.wantEnd()
}

func TestRequests(t *testing.T) {
	for _, tc := range []struct {
		export, request string
		diskErr         error
		errno           int
		data, calls     string
	}{
		{"0", header(0, 0, 7, 'x', 3), nil, 0, "xxx", "read 3 at 120"},
		{"0", header(0, 1, 7, 5, 2) + "hi", nil, 0, "", "write hi at 5"},
		{"0", header(1, 1, 7, 5, 2) + "hi", nil, 0, "", "fua hi at 5"},
		{"0", header(0, 3, 7, 0, 0), nil, 0, "", "sync"},
		{"0", header(1, 4, 7, 0, diskSize), nil, 0, "", "discard 67108864 at 0, sync"},
		{"0", header(0, 6, 7, 0, diskSize), nil, 0, "", "zero 67108864 at 0 unmap true"},
		{"0", header(3, 6, 7, 5, 2), nil, 0, "", "zero 2 at 5 unmap false, sync"},
		{"0", header(0, 6, 7, 1, diskSize), nil, 28, "", ""},
		{"0", header(16, 6, 7, 5, 2), nil, 22, "", ""},
		{"0", header(0, 5, 7, 5, 2), nil, 22, "", ""},
		{"1", header(0, 6, 7, 5, 2), nil, 1, "", ""},
		{"0", header(0, 0, 7, 0, 3), errors.New("gone"), 5, "", "read 3 at 0"},
		{"0", header(0, 3, 7, 0, 0), fs.ErrPermission, 1, "", "sync"},
		{"0", header(0, 3, 7, 0, 0), syscall.ENOSPC, 28, "", "sync"},
		{"0", header(0, 0, 7, diskSize-1, 2), nil, 22, "", ""},
		{"0", header(0, 0, 7, -1, 2), nil, 22, "", ""},
		{"0", header(0, 0, 7, 0, 32<<20+1), nil, 22, "", ""},
		{"0", header(0, 1, 7, diskSize-1, 2) + "hi", nil, 28, "", ""},
		{"0", header(2, 1, 7, 0, 2) + "hi", nil, 22, "", ""},
		{"0", header(0, 99, 7, 0, 0), nil, 22, "", ""},
		{"1", header(0, 1, 7, 0, 2) + "hi", nil, 1, "", ""},
		{"1", header(0, 4, 7, 0, 2), nil, 1, "", ""},
	} {
		d := &fakeDisk{err: tc.diskErr}
		p := connect(t, export(d))
		p.choose(tc.export)
		p.send(tc.request + header(0, 2, 0, 0, 0))
		p.want(answer(tc.errno, 7) + tc.data)
		p.wantEnd()
		check.Equal(t, strings.Join(d.calls, ", "), tc.calls)
	}
}

func TestRequestsOverlapWithinABudget(t *testing.T) {
	for length, want := range map[int]int{1: 128, 8 << 20: 4} {
		synctest.Test(t, func(t *testing.T) {
			d := &fakeDisk{gate: make(chan struct{})}
			p := connect(t, export(d))
			p.choose("0")
			p.send(strings.Repeat(header(0, 0, 7, 0, length), 200))
			synctest.Wait()
			check.Equal(t, len(d.calls), want)

			p.stop() // what has begun is still answered
			synctest.Wait()
			for range want {
				d.gate <- struct{}{}
				p.want(answer(0, 7))
				p.take(length)
			}
			p.wantEnd()
		})
	}
}

func TestAllClientsShareABudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := &fakeDisk{gate: make(chan struct{})}
		s := export(d)
		peers := make([]peer, 4)
		for i := range peers {
			peers[i] = connect(t, s)
			peers[i].choose("0")
		}
		synctest.Wait()
		for _, p := range peers {
			p.send(strings.Repeat(header(0, 0, 7, 0, 8<<20), 4))
		}
		synctest.Wait()
		check.Equal(t, len(d.calls), 8)

		late := connect(t, s) // the others hold everything, yet do not hold it up
		late.choose("0")
		late.send(header(1, 1, 7, 0, 2) + "hi")
		late.want(answer(0, 7))
		close(d.gate)
	})
}

func TestADeadClientsWriteLandsBeforeItsSuccessors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := &fakeDisk{gate: make(chan struct{})}
		exports := export(d)
		dead := connect(t, exports)
		next := connect(t, exports)
		dead.choose("0")
		dead.send(header(0, 1, 1, 0, 3) + "old")
		check.NoError(t, dead.Close())
		synctest.Wait()
		next.choose("0")
		next.send(header(1, 1, 2, 2, 3) + "new" + header(1, 1, 3, 5, 3) + "far")
		next.want(answer(0, 3))
		synctest.Wait()
		check.Equal(t, len(d.calls), 1)
		close(d.gate)
		next.want(answer(0, 2))
		check.DeepEqual(t, d.calls, []string{"fua far at 5", "write old at 0", "fua new at 2"})
	})
}

func TestWhatADeadClientLeftUnreadIsDropped(t *testing.T) {
	t.Chdir(t.TempDir())
	listener, err := unixsock.Listen(t.Context(), "s")
	check.NoError(t, err)
	defer listener.Close()
	conn, err := net.Dial("unix", "s")
	check.NoError(t, err)
	far, err := listener.Accept()
	check.NoError(t, err)
	d := &fakeDisk{gate: make(chan struct{})}
	var served sync.WaitGroup
	served.Go(func() { socketExport(d).serveClient(t.Context(), far) })

	p := peer{Conn: conn, t: t}
	p.take(18)
	p.send(u32(3))
	p.choose("0")
	p.send(strings.Repeat(header(0, 0, 1, 0, 1), maxRequests) + header(1, 1, 2, 0, 3) + "old")
	check.NoError(t, conn.Close())
	close(d.gate)
	served.Wait()
	check.Equal(t, len(d.calls), maxRequests)
}

func TestOversizeInputEndsTheConnection(t *testing.T) {
	p := connect(t, export(new(fakeDisk)))
	p.send("IHAVEOPT" + u32(7) + u32(1<<32-1))
	p.wantEnd()
	p = connect(t, export(new(fakeDisk)))
	p.choose("0")
	p.send(header(0, 1, 0, 0, 1<<32-1))
	p.wantEnd()
}

func TestURI(t *testing.T) {
	check.Equal(t, URI("0", "/run/a b&é.sock"), "nbd+unix:///0?socket=/run/a%20b%26%C3%A9.sock")
}

// Whatever a client sends, the disk is asked only for what it has, and the server returns.
func FuzzClient(f *testing.F) {
	handshake := "IHAVEOPT" + u32(7) + u32(7) + u32(1) + "0\x00\x00"
	f.Add([]byte(handshake + header(0, 0, 1, diskSize-8, 8) + header(1, 1, 2, 0, 2) + "hi"))
	f.Fuzz(func(t *testing.T, input []byte) {
		d := new(fakeDisk)
		p := connect(t, export(d))
		var drained sync.WaitGroup
		drained.Go(func() { _, _ = io.Copy(io.Discard, p) })
		_, _ = p.Write(append(input, header(0, 2, 0, 0, 0)...))
		p.stop()
		drained.Wait()
		for _, call := range d.calls {
			var n, offset int
			if _, err := fmt.Sscanf(call, "read %d at %d", &n, &offset); err == nil {
				check.That(t, offset >= 0 && offset+n <= diskSize, "%s", call)
			}
		}
	})
}
