package udp

import (
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestWhatCameWhileMutedWakesServe(t *testing.T) {
	conn, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	check.NoError(t, err)
	self := netip.MustParseAddrPort(conn.LocalAddr().String())
	s, err := newKernelSocket(conn)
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
			_, err := s.Read(func(netip.AddrPort, []byte) { got++ })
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
