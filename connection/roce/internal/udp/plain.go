package udp

import (
	"errors"
	"net"
	"net/netip"
)

// plainSocket moves one datagram a call through any packet connection.
type plainSocket struct {
	net.PacketConn
	buf  []byte
	n    int
	from net.Addr
}

func (s *plainSocket) Serve(drain func() error) (err error) {
	for err == nil {
		s.n, s.from, err = s.ReadFrom(s.buf)
		if err == nil {
			err = drain()
		}
	}
	return err
}

func (s *plainSocket) Read(deliver Deliver) (more bool, err error) {
	if addr, ok := s.from.(*net.UDPAddr); ok {
		deliver(netip.AddrPortFrom(addr.AddrPort().Addr().Unmap(), uint16(addr.Port)), 0, s.buf[:s.n])
	}
	s.from = nil
	return false, nil
}

func (s *plainSocket) Write(to netip.AddrPort, b *Batch) error {
	addr := net.UDPAddrFromAddrPort(to)
	for _, r := range b.runs {
		if _, err := s.WriteTo(b.buf[r.start:r.end], addr); err != nil {
			return err
		}
	}
	return nil
}

func (s *plainSocket) NewFlow(TOS) (Flow, uint16, error) { return nil, 0, errors.ErrUnsupported }

func (s *plainSocket) Segments() bool     { return false }
func (s *plainSocket) ReceiveBuffer() int { return 2 * socketBuffer }
