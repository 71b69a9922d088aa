package udp

import (
	"net"
	"net/netip"
)

// plainSocket moves one datagram a call through any packet connection.
type plainSocket struct {
	net.PacketConn
	buf []byte
}

func (s *plainSocket) Read(deliver func(netip.AddrPort, []byte)) error {
	n, from, err := s.ReadFrom(s.buf)
	if addr, ok := from.(*net.UDPAddr); ok && err == nil {
		deliver(netip.AddrPortFrom(addr.AddrPort().Addr().Unmap(), uint16(addr.Port)), s.buf[:n])
	}
	return err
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

func (s *plainSocket) Segments() bool     { return false }
func (s *plainSocket) ReceiveBuffer() int { return socketBuffer }
