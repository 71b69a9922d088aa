//go:build lab

package lab

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/srpinit/srpinit"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/readme"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/session"
)

var (
	hostAddr   = netip.MustParseAddr("192.0.2.1")
	realTarget = login.Target{
		Addr: mad.Addr{GID: netip.MustParseAddr("192.0.2.2").As16()}, Service: connection.PortService(5555),
		IOCGUID: 0x505400fffe000002, IDExt: 0x505400fffe000002, Class: ioc.ClassSRP,
	}
)

func openEndpoint(t *testing.T, cfg roce.Config) *roce.Endpoint {
	t.Helper()
	e, err := roce.Open(hostAddr, cfg)
	check.NoError(t, err)
	t.Cleanup(func() { check.NoError(t, e.Close()) })
	return e
}

func dial(t *testing.T, cm *connection.Manager, cfg login.Config) *login.Conn {
	t.Helper()
	conn, err := login.Dial(t.Context(), cm, login.Identity{GUID: 1}, realTarget, cfg)
	check.NoError(t, err)
	return conn
}

func disks(t *testing.T, conn *login.Conn) (*session.Session, []*session.LUN) {
	t.Helper()
	s := session.New(conn, session.Config{})
	t.Cleanup(func() { check.NoError(t, s.Close()) })
	luns, err := s.LUNs(t.Context())
	check.NoError(t, err)
	return s, luns
}

func TestFUAAndPartialBlocks(t *testing.T) {
	fua := filter(t, fuaWrite+"counter")
	e := openEndpoint(t, roce.Config{})
	_, luns := disks(t, dial(t, e.CM(), login.Config{}))
	for n, l := range luns {
		want := random(3 << 20)
		offset := l.Info().Size - int64(len(want))
		_, err := l.WriteAt(want, offset)
		check.NoError(t, err)
		patch := random(10000)
		copy(want[777:], patch)
		_, err = l.WriteAtFUA(patch, offset+777)
		check.NoError(t, err)
		wantStored(t, n, offset, want)

		got := make([]byte, len(want)-1)
		_, err = l.ReadAt(got, offset+1)
		check.NoError(t, err)
		check.That(t, bytes.Equal(got, want[1:]), "LUN %d reads back other data", n)
	}
	check.That(t, fua()[1] > 0, "no WRITE had the FUA bit")
	check.Equal(t, e.Stats().Damaged, 0)
}

func TestMessageSizeFallsBack(t *testing.T) {
	conn := dial(t, openEndpoint(t, roce.Config{}).CM(), login.Config{MessageSize: 16 << 10})
	check.Equal(t, conn.Limits, login.Limits{Credits: 128, MessageSize: 4164, ImmediateOffset: 68})
}

// Linux raises a unit attention when a LUN is added, and none when one is swapped.
func TestUnitAttention(t *testing.T) {
	const functions = `cd ` + portGroup + `; core=/sys/kernel/config/target/core/fileio_0
		map() { mkdir lun/lun_$1; ln -s $core/$2 lun/lun_$1/disk
			for a in acls/*; do mkdir $a/lun_$1; ln -s $PWD/lun/lun_$1 $a/lun_$1/lun; done; }
		unmap() { rm acls/*/lun_$1/lun; rmdir acls/*/lun_$1; rm lun/lun_$1/disk; rmdir lun/lun_$1; }
		`
	s, luns := disks(t, dial(t, openEndpoint(t, roce.Config{}).CM(), login.Config{}))
	on(t, "target",
		functions+`mkdir $core/extra; echo fd_dev_name=/run/guest/extra.img,fd_dev_size=1073741824 >$core/extra/control
		echo 1 >$core/extra/enable; echo 5b1ab0ff-0000-0000-0000-000000000000 >$core/extra/wwn/vpd_unit_serial; map 2 extra`)
	data := random(4096)
	for _, l := range luns {
		_, err := l.WriteAt(data, 0)
		check.NoError(t, err)
	}
	wantStored(t, 0, 0, data)
	check.That(t, s.Stats().Retried > 0, "the target raised no unit attention")

	on(t, "target", functions+"unmap 2; unmap 0; map 0 extra; map 2 disk0")
	t.Cleanup(func() {
		on(t, "target", functions+"unmap 2; unmap 0; map 0 disk0; rmdir $core/extra; rm /run/guest/extra.img")
	})
	_, err := luns[0].WriteAt(data, 0)
	check.ErrorIs(t, err, session.ErrChanged)
	wantText(t, on(t, "target", "tr -d '\\0' </run/guest/extra.img | wc -c"), "0\n")
}

func TestHandshakeSurvivesALossOfEachMessage(t *testing.T) {
	lost := filter(t, cmMessage+"0x10 numgen inc mod 1000 0 counter drop",
		cmMessage+"0x13 numgen inc mod 1000 0 counter drop",
		cmMessage+"0x14 numgen inc mod 1000 0 counter drop", cmMessage+"0x15 numgen inc mod 1000 0 counter drop")
	s, luns := disks(t, dial(t, openEndpoint(t, roce.Config{}).CM(), login.Config{}))
	check.Equal(t, len(luns), 2)
	check.NoError(t, s.Close())
	check.DeepEqual(t, lost(), []int{0, 1, 0, 0, 1, 0, 1, 1}) // REP inbound; REQ, RTU and DREQ outbound
}

// Linux answers a repeated REQ with an MRA while a listener has not decided.
// ib_srpt decides at once, so we stop an rping.
func TestMRAExtendsTheWait(t *testing.T) {
	pid := on(t, "target", `rping -s -a 192.0.2.2 -p 7174 >/dev/null 2>&1 &
		until rdma resource show cm_id | grep 7174 | grep -q LISTEN; do kill -0 $!; sleep 0.1; done
		kill -STOP $!; echo $!`)
	t.Cleanup(func() { try(t, "srplab", "on", "target", "kill -KILL "+pid) })
	mras := filter(t, cmMessage+"0x11 counter")
	cfg := connection.Config{Timeout: 250 * time.Millisecond, Attempts: 8}
	cm, dialled := openEndpoint(t, roce.Config{CM: cfg}).CM(), make(chan error, 1)
	go func() {
		_, _, err := cm.Dial(t.Context(), realTarget.Addr, connection.PortService(7174), nil)
		dialled <- err
	}()
	select {
	case err := <-dialled:
		t.Fatalf("Dial did not wait for the listener: %v", err)
	case <-time.After(2 * cfg.Timeout * time.Duration(cfg.Attempts)): // twice what it would wait without an MRA
	}
	on(t, "target", "kill -CONT "+pid)
	check.NoError(t, <-dialled)
	check.That(t, mras()[0] > 0, "Linux sent no MRA")
}

func TestACancelledLoginLeavesNoChannel(t *testing.T) {
	channels := func() int { return numbers(t, on(t, "target", "rdma res show qp | grep -c 'type RC' || true"))[0] }
	others := channels()
	replies := filter(t, cmMessage+"0x13 counter")
	cm := openEndpoint(t, roce.Config{}).CM()
	await(t, "a login that is cancelled before its reply", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		conn, err := login.Dial(ctx, cm, login.Identity{GUID: 0xca}, realTarget, login.Config{})
		if err == nil {
			check.NoError(t, conn.Close())
		}
		return err != nil && replies()[0] > 0
	})
	awaitBriefly(t, "the end of its channel", func() bool { return channels() <= others })
}

// reusingTransport gives its first two queue pairs one number, like a host that has rebooted.
type reusingTransport struct{ made atomic.Int32 }

func (*reusingTransport) GUID() mad.GUID { return 0x5eed }
func (*reusingTransport) GID() mad.GID   { return hostAddr.As16() }

func (r *reusingTransport) NewQueuePair(mad.Addr) (connection.QueuePair, error) {
	return &idleQueuePair{number: mad.QPN(0x100 + max(r.made.Add(1), 2)), done: make(chan struct{})}, nil
}

// idleQueuePair has no data path.
type idleQueuePair struct {
	connection.Channel
	number mad.QPN
	done   chan struct{}
	err    atomic.Pointer[error]
}

func (q *idleQueuePair) Number() mad.QPN               { return q.number }
func (*idleQueuePair) MTU() int                        { return 1024 }
func (*idleQueuePair) Connect(connection.Params) error { return nil }
func (q *idleQueuePair) Done() <-chan struct{}         { return q.done }
func (q *idleQueuePair) Err() error                    { return *q.err.Load() }

func (q *idleQueuePair) Stop(cause error) {
	if q.err.CompareAndSwap(nil, &cause) {
		close(q.done)
	}
}

func TestStaleConnection(t *testing.T) {
	stale := filter(t, cmMessage+"0x12 @th,496,16 10 counter")
	transport := new(reusingTransport)
	cm := connection.NewManager(openEndpoint(t, roce.Config{}).MAD(), transport, connection.Config{})
	defer cm.Close()
	old := dial(t, cm, login.Config{Multichannel: true})
	dial(t, cm, login.Config{Multichannel: true})
	check.That(t, stale()[0] > 0, "Linux sent no REJ 10")
	check.Equal(t, transport.made.Load(), 3)
	select {
	case <-old.Done():
		check.That(t, errors.Is(old.Err(), connection.ErrDisconnected), "the old connection ended with %v", old.Err())
	case <-time.After(patience):
		t.Error("the old connection got no DREQ")
	}
}

func TestRNRBothWays(t *testing.T) {
	// Without our RTU the target takes commands in but runs none, so it runs out of receive buffers.
	rnrs := filter(t, syndrome+"0x20-0x3f counter", cmMessage+"0x14 drop")
	conn := dial(t, openEndpoint(t, roce.Config{CM: connection.Config{Timeout: time.Second}}).CM(), login.Config{})
	const commands = 140
	for tag := range srp.Tag(commands) {
		check.NoError(t, conn.Send((&srp.Cmd{Tag: tag}).Append(nil), nil)) // TEST UNIT READY
	}
	await(t, "the target's RNR NAK", func() bool { return rnrs()[0] > 0 })
	heal(t)

	rnrs = filter(t, syndrome+"0x20-0x3f counter")
	await(t, "our RNR NAK", func() bool { return rnrs()[1] > 0 })
	var responses atomic.Int32
	conn.Receive(func([]byte) { responses.Add(1) })
	await(t, "every response", func() bool { return responses.Load() == commands || conn.Err() != nil })
	check.NoError(t, conn.Err())
}

func TestSmokeREADMEProgram(t *testing.T) {
	check.Equal(t, strings.TrimSpace(run(t, readme.Build(t, "../.."), openTarget)),
		"naa.60014055b1ab00000000000000000000 1073741824\nnaa.60014055b1ab00100000000000000000 268435456")
}

// openDisk opens LUN 1 through the root package.
func openDisk(t *testing.T, targets ...string) *srpinit.Disk {
	t.Helper()
	return openDiskWith(t, nil, targets...)
}

func openDiskWith(t *testing.T, tunables []string, targets ...string) *srpinit.Disk {
	t.Helper()
	client, err := srpinit.Open(t.Context(), targets, srpinit.Config{LUNs: []uint64{1}, Tunables: tunables})
	check.NoError(t, err)
	t.Cleanup(func() { check.NoError(t, client.Close()) })
	found, err := client.Disks(t.Context())
	check.NoError(t, err)
	check.Equal(t, len(found), 1)
	return found[0]
}

// startWrite writes and flushes random data. Its result waits for that, and finds the data in the backing file.
func startWrite(t *testing.T, disk *srpinit.Disk) (finish func()) {
	const offset = 12345
	data := random(3 << 20)
	done := make(chan error, 1)
	go func() {
		_, err := disk.WriteAt(data, offset)
		done <- errors.Join(err, disk.Sync())
	}()
	return func() {
		t.Helper()
		select {
		case err := <-done:
			check.NoError(t, err)
		case <-time.After(patience):
			t.Fatal("the write has not ended")
		}
		wantStored(t, int(disk.LUN()), offset, data)
	}
}

func TestLibraryWritesThroughADroppedLink(t *testing.T) {
	disk := openDisk(t, openTarget)
	startWrite(t, disk)()
	requests := filter(t, cmMessage+"0x10 counter drop", dropAll)
	finish := startWrite(t, disk)
	await(t, "an attempt to log in again", func() bool { return requests()[1] > 0 })
	heal(t)
	finish()
}

func TestLibraryWritesThroughAFailover(t *testing.T) {
	disk := openDisk(t, openTarget, secondPort)
	startWrite(t, disk)()
	lost := filter(t, "ip daddr 192.0.2.2 udp dport 4791 counter drop", "ip saddr 192.0.2.2 "+dropAll)
	startWrite(t, disk)()
	check.That(t, lost()[1] > 0, "the session was not using the first address")
}
