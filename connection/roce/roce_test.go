package roce_test

import (
	"bytes"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/simnet"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/wiretest"
	"github.com/srpinit/srpinit/mad"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func connect(t *testing.T, from, to *roce.Endpoint, addr netip.Addr) (active, passive *connection.Conn) {
	t.Helper()
	conns := make(chan *connection.Conn, 1)
	to.CM().Listen(1, func(o *connection.Offer) {
		c, _ := o.Accept(nil)
		conns <- c
	})
	active, _, err := from.CM().Dial(t.Context(), mad.Addr{GID: addr.As16()}, 1, nil)
	check.NoError(t, err)
	return active, <-conns
}

// wantRDMA writes to passive's memory and reads it back.
func wantRDMA(t *testing.T, active, passive *connection.Conn, size int) {
	t.Helper()
	want := testbed.Random(size)
	remote := make([]byte, size)
	got := make([]byte, size)
	done := make(chan error, 2)
	writable, err := passive.Register(remote, connection.RemoteWrite)
	check.NoError(t, err)
	readable, err := passive.Register(remote, connection.RemoteRead)
	check.NoError(t, err)
	check.NoError(t, active.Write(writable, want, func(err error) { done <- err }))
	check.NoError(t, active.Read(readable, got, func(err error) { done <- err }))
	check.NoError(t, <-done)
	check.NoError(t, <-done)
	check.That(t, bytes.Equal(got, want), "the data differs")
}

func openLoopback(t *testing.T, cfg roce.Config) (*roce.Endpoint, netip.Addr) {
	t.Helper()
	addr, err := roce.Source(netip.MustParseAddr("127.0.0.1"))
	check.NoError(t, err)
	e, err := roce.Open(addr, cfg)
	check.NoError(t, err)
	t.Cleanup(func() { check.NoError(t, e.Close()) })
	return e, addr
}

func TestKernelSockets(t *testing.T) {
	for _, mtu := range []int{256, 1024, 4096} {
		a, addr := openLoopback(t, roce.Config{MTU: mtu})
		b, _ := openLoopback(t, roce.Config{})
		active, passive := connect(t, b, a, addr)
		wantRDMA(t, active, passive, 3<<20+1)
		check.Equal(t, a.Stats().Damaged+b.Stats().Damaged, 0)
		check.Equal(t, a.GUID().String(), "020000fffe000001")

		_, err := roce.Open(addr, roce.Config{})
		check.ErrorIs(t, err, syscall.EADDRINUSE)
	}
}

// Loopback has one IPv6 address, so the endpoint talks to itself, on a port that no other test has.
func TestIPv6KernelSocket(t *testing.T) {
	conn, err := net.ListenUDP("udp6", &net.UDPAddr{IP: net.IPv6loopback})
	if err != nil {
		t.Skip("this machine has no IPv6 loopback:", err)
	}
	e, err := roce.New(conn, 1, roce.Config{})
	check.NoError(t, err)
	defer e.Close()
	active, passive := connect(t, e, e, netip.IPv6Loopback())
	wantRDMA(t, active, passive, 1<<20)
	check.Equal(t, e.Stats().Damaged, 0)
}

func TestDamagedPacketsAreCountedAndMadeUpFor(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		peer := b.Endpoint(testbed.TargetIP, roce.Config{})
		active, passive := connect(t, b.Initiator, peer, testbed.TargetIP)
		var damaged uint64
		random := rand.New(rand.NewPCG(1, 2))
		b.SetFault(func(_, _ netip.Addr, datagram []byte) []time.Duration {
			if random.IntN(20) == 0 && len(datagram) > 4096 {
				datagram[100] ^= 1
				damaged++
			}
			return simnet.Pass
		})
		wantRDMA(t, active, passive, 1<<20)
		testbed.Settle()
		b.SetFault(nil)
		check.That(t, damaged > 0 && b.Initiator.Stats().Retransmitted > 0, "nothing happened")
		check.Equal(t, b.Initiator.Stats().Damaged+peer.Stats().Damaged, damaged)
	})
}

func TestConnectionsThatAwaitDataShareTheSocketsBuffer(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		const buffer = 16 << 20
		peer := b.Endpoint(testbed.TargetIP, roce.Config{})
		writer, first := connect(t, peer, b.Initiator, testbed.InitiatorIP)
		_, second := connect(t, peer, b.Initiator, testbed.InitiatorIP)
		data, done := make([]byte, buffer+1), make(chan error, 1)
		region, err := first.Register(make([]byte, len(data)), connection.RemoteWrite)
		check.NoError(t, err)
		check.NoError(t, writer.Write(region, data, func(err error) { done <- err }))
		check.NoError(t, <-done)
		_, err = first.Register(nil, connection.RemoteWrite) // the window is renewed with each key
		check.NoError(t, err)
		check.Equal(t, first.Window().In, buffer)

		_, err = second.Register(make([]byte, 1), connection.RemoteWrite)
		check.NoError(t, err)
		check.Equal(t, first.Window().In, buffer/2)
		check.NoError(t, second.Close())
		check.Equal(t, first.Window().In, buffer)
	})
}

func TestDataThatFaultsEndsOnlyItsConnection(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		const size, left = 1 << 20, 64 << 10
		file, err := os.Create(filepath.Join(t.TempDir(), "short"))
		check.NoError(t, err)
		defer file.Close()
		check.NoError(t, file.Truncate(left))
		data, err := syscall.Mmap(int(file.Fd()), 0, size, syscall.PROT_READ, syscall.MAP_SHARED)
		check.NoError(t, err)
		defer func() { check.NoError(t, syscall.Munmap(data)) }()

		peer := b.Endpoint(testbed.TargetIP, roce.Config{})
		active, passive := connect(t, b.Initiator, peer, testbed.TargetIP)
		region, err := passive.Register(make([]byte, size), connection.RemoteWrite)
		check.NoError(t, err)
		done := make(chan error, 1)
		check.NoError(t, active.Write(region, data, func(err error) { done <- err }))
		err = <-done
		check.That(t, err != nil && strings.Contains(err.Error(), "cut short"), "the write ended with %v", err)
		<-passive.Done()

		active, passive = connect(t, b.Initiator, peer, testbed.TargetIP)
		wantRDMA(t, active, passive, size)
	})
}

func TestPacketFromAnotherHostIsDropped(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		peer := b.Endpoint(testbed.TargetIP, roce.Config{PathTimeout: time.Second})
		active, passive := connect(t, b.Initiator, peer, testbed.TargetIP)
		var stolen []byte
		b.SetFault(func(_, _ netip.Addr, datagram []byte) []time.Duration {
			stolen = datagram
			return nil
		})
		active.Receive(func([]byte) { t.Error("a stranger's message was delivered") })
		check.NoError(t, passive.Send([]byte("hi"), nil))
		b.SetFault(func(from, _ netip.Addr, _ []byte) []time.Duration {
			if from == testbed.TargetIP {
				return nil
			}
			return simnet.Pass
		})
		inject(t, b, netip.MustParseAddr("192.0.2.9"), stolen)
		check.Equal(t, b.Initiator.Stats(), roce.Stats{Dropped: 1})

		<-passive.Done()
		check.ErrorIs(t, passive.Err(), connection.ErrTimeout)
	})
}

// inject sends datagram to the initiator, with a good ICRC if it is long enough for one.
func inject(t *testing.T, b *testbed.Bed, from netip.Addr, datagram []byte) {
	t.Helper()
	flow := ib.Flow{Src: netip.AddrPortFrom(from, ib.RoCEPort), Dst: netip.AddrPortFrom(testbed.InitiatorIP, ib.RoCEPort)}
	datagram = bytes.Clone(datagram)
	if len(datagram) >= 16 {
		new(ib.ICRC).Seal(flow, 0, datagram)
	}
	conn := b.Listen(from)
	defer conn.Close()
	_, err := conn.WriteTo(datagram, net.UDPAddrFromAddrPort(flow.Dst))
	check.NoError(t, err)
	testbed.Settle()
}

func TestEveryLengthIsACountedDrop(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		datagram := make([]byte, 5000)
		copy(datagram, wiretest.Frames(t, wiretest.Management)[1].Datagram)
		for n := range datagram {
			inject(t, b, testbed.TargetIP, datagram[:n])
		}
		stats := b.Initiator.Stats()
		check.Equal(t, stats.Damaged+stats.Dropped, uint64(len(datagram)))
	})
}

// Whatever arrives, a listening endpoint still takes a connection afterwards, and leaves nothing running.
func FuzzEndpoint(f *testing.F) {
	for _, name := range []string{wiretest.Session, wiretest.Rejected, wiretest.Management} {
		for _, frame := range wiretest.Frames(f, name) {
			if frame.Packet.Opcode == ib.UDSendOnly {
				f.Add(frame.Datagram)
			}
		}
	}
	stranger := netip.MustParseAddr("192.0.2.3")
	req := ib.MAD{Class: ib.ClassCM, Version: 2, Method: ib.MethodSend, Attribute: ib.AttrREQ}
	req.Data = (&ib.REQ{
		ServiceID: 2, MTU: ib.MTU1024, LocalGID: stranger.As16(), RemoteGID: testbed.InitiatorIP.As16(),
	}).Append(nil)
	seed := ib.Packet{Opcode: ib.UDSendOnly, DestQP: 1, DETH: ib.DETH{QKey: ib.GSIQKey}, Payload: req.Append(nil)}
	f.Add(seed.Append(nil))
	f.Fuzz(func(t *testing.T, datagram []byte) {
		testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
			b.Initiator.CM().Listen(2, func(o *connection.Offer) { _, _ = o.Accept(nil) })
			inject(t, b, stranger, datagram)
			inject(t, b, stranger, datagram)
			active, passive := connect(t, b.Endpoint(testbed.TargetIP, roce.Config{}), b.Initiator, testbed.InitiatorIP)
			wantRDMA(t, active, passive, 100)
		})
	})
}
