package udp

import (
	"io"
	"net"
	"net/netip"
	"testing"
	"time"
	"unsafe"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestWhatCameWhileMutedWakesServe(t *testing.T) {
	conn, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	check.NoError(t, err)
	self := netip.MustParseAddrPort(conn.LocalAddr().String())
	s, err := newKernelSocket(conn, Options{})
	check.NoError(t, err)
	send := func() {
		b := NewBatch(s)
		defer b.Release()
		b.Add(1)
		check.NoError(t, s.Write(self, b))
	}
	const rounds = 100
	muted, served := make(chan struct{}, 2*rounds), make(chan error)
	go func() {
		served <- s.Serve(func() error {
			var got int
			_, err := s.Read(func(netip.AddrPort, TOS, []byte) { got++ })
			if got > 0 {
				s.Mute()
				muted <- struct{}{}
			}
			return err
		})
	}()
	send()
	for round := range rounds {
		select {
		case <-muted:
		case <-time.After(time.Minute):
			t.Fatalf("datagram %d woke nobody", round)
		}
		send()
		s.Unmute()
	}
	check.NoError(t, s.Close())
	check.ErrorIs(t, <-served, net.ErrClosed)
}

func listen(t *testing.T, addr string, opts Options) (*kernelSocket, netip.AddrPort) {
	t.Helper()
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(netip.MustParseAddr(addr), 0)))
	if err != nil && addr == "::1" {
		t.Skip("this machine has no IPv6 loopback:", err)
	}
	check.NoError(t, err)
	self := netip.MustParseAddrPort(conn.LocalAddr().String())
	s, err := newKernelSocket(conn, opts)
	check.NoError(t, err)
	t.Cleanup(func() { check.NoError(t, s.Close()) })
	return s, self
}

func TestAFlowHasItsOwnPortAndTOS(t *testing.T) {
	for _, addr := range []string{"127.0.0.1", "::1"} {
		t.Run(addr, func(t *testing.T) {
			s, self := listen(t, addr, Options{ECN: true})
			const tos, datagrams = 106, 3
			flow, port, err := s.NewFlow(tos)
			check.NoError(t, err)
			defer flow.Close()
			check.That(t, port >= firstFlowPort && port != self.Port(), "the flow has port %d", port)
			b := NewBatch(flow)
			defer b.Release()
			for range datagrams {
				b.Add(100)
			}
			check.NoError(t, flow.Write(self, b))
			got := 0
			check.ErrorIs(t, s.Serve(func() error {
				_, err := s.Read(func(from netip.AddrPort, gotTOS TOS, datagram []byte) {
					check.Equal(t, from, netip.AddrPortFrom(self.Addr(), port))
					check.Equal(t, gotTOS, tos)
					check.Equal(t, len(datagram), 100)
					got++
				})
				if got == datagrams {
					return io.EOF
				}
				return err
			}), io.EOF)
		})
	}
}

func TestWithoutGSOEachDatagramIsASend(t *testing.T) {
	s, _ := listen(t, "127.0.0.1", Options{NoGSO: true})
	flow, _, err := s.NewFlow(0)
	check.NoError(t, err)
	defer flow.Close()
	b := NewBatch(flow)
	defer b.Release()
	b.Add(100)
	_, id := b.Add(100)
	check.Equal(t, len(b.runs), 2)
	check.Equal(t, id, 0)
}

func TestPayloadsAreAligned(t *testing.T) {
	const header, datagrams = 12, 3
	wantAligned := func(datagram []byte) { check.Equal(t, uintptr(unsafe.Pointer(&datagram[header]))%alignment, 0) }
	s, self := listen(t, "127.0.0.1", Options{})
	b := NewBatch(s)
	defer b.Release()
	for i := range datagrams {
		datagram, _ := b.Add(100 + 4*i) // each begins a run
		wantAligned(datagram)
	}
	check.NoError(t, s.Write(self, b))
	got := 0
	check.ErrorIs(t, s.Serve(func() error {
		_, err := s.Read(func(_ netip.AddrPort, _ TOS, datagram []byte) {
			wantAligned(datagram)
			got++
		})
		if got == datagrams {
			return io.EOF
		}
		return err
	}), io.EOF)
}
