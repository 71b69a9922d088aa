// Command ibswitch is the InfiniBand switch of the softib lab. It forwards by the table that the subnet
// manager writes, routes directed SMPs, and sends traps. ../softib.c describes the packets and the cable.
package main

import (
	"encoding/binary"
	"log"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"
)

const (
	ports      = 36
	dataPort   = 4791
	linkPort   = 4792
	cableLoss  = 5 * time.Second // without a hello; emulated guests can stall for seconds
	reminder   = 3 * time.Second
	headers    = 20 // BTH and DETH
	madLen     = 256
	trailerLen = 4
	permissive = 0xffff
	udSend     = 0x64
)

var be = binary.BigEndian

type port struct {
	peer     netip.Addr
	heard    time.Time
	disabled bool
	info     portInfo // ours
	peerInfo portInfo
}

type fabricSwitch struct {
	mu         sync.Mutex
	data       *net.UDPConn
	ports      [ports + 1]port
	switchInfo [64]byte
	tables     map[tableKey][64]byte
	traps      uint64
	announced  time.Time
}

// portOf plugs 192.0.2.N into port N, and 203.0.113.N into port 10+N.
func portOf(peer netip.Addr) int {
	ip := peer.As4()
	if ip[0] == 203 {
		ip[3] += 10
	}
	return min(int(ip[3]), ports)
}

func listen(port int) *net.UDPConn {
	conn, err := net.ListenUDP("udp4", &net.UDPAddr{Port: port})
	if err != nil {
		log.Fatal(err)
	}
	_ = conn.SetReadBuffer(8 << 20)
	return conn
}

func (s *fabricSwitch) serve(conn *net.UDPConn, handle func(packet []byte, from netip.AddrPort)) {
	buf := make([]byte, 9000)
	for {
		n, from, err := conn.ReadFromUDPAddrPort(buf)
		if err != nil {
			log.Fatal(err)
		}
		s.mu.Lock()
		handle(buf[:n], from)
		s.mu.Unlock()
	}
}

func main() {
	s := newSwitch(listen(dataPort))
	link := listen(linkPort)
	go s.serve(s.data, func(packet []byte, from netip.AddrPort) { s.receive(packet, portOf(from.Addr())) })
	go s.serve(link, func(hello []byte, from netip.AddrPort) {
		_, _ = link.WriteToUDPAddrPort([]byte{s.hello(hello, from.Addr())}, from)
	})
	for range time.Tick(time.Second) {
		s.mu.Lock()
		for n := 1; n <= ports; n++ {
			s.train(n)
		}
		s.remind()
		s.mu.Unlock()
	}
}

// hello returns 1 if the link is up. The switch also sends the adapter's trap for a change of its capabilities.
func (s *fabricSwitch) hello(info []byte, from netip.Addr) byte {
	n := portOf(from)
	p := &s.ports[n]
	was := p.peerInfo
	p.peer = from
	p.heard = time.Now()
	copy(p.peerInfo[:], info)
	if p.peerInfo.state() == down && p.info.state() > initializing { // it has been reset
		s.setLink(n, false)
	}
	s.train(n)
	if now := &p.peerInfo; now.lid() != 0 && now.capabilities() != was.capabilities() {
		details := be.AppendUint32(be.AppendUint32(be.AppendUint16(nil, 0), uint32(now.lid())<<16), now.capabilities())
		s.trap(now.lid(), now.smLID(), informational, channelAdapter, 144, details)
	}
	if p.info.state() == down {
		return 0
	}
	return 1
}

func (s *fabricSwitch) train(n int) {
	p := &s.ports[n]
	if up := !p.disabled && time.Since(p.heard) < cableLoss; up != (p.info.state() != down) {
		s.setLink(n, up)
	}
}

func (s *fabricSwitch) setLink(n int, up bool) {
	s.ports[n].info.setLink(up, s.ports[n].disabled)
	s.announce()
}

// remind announces a link again that the subnet manager has not made active. It misses a change during its sweep.
func (s *fabricSwitch) remind() {
	waiting := slices.ContainsFunc(s.ports[1:], func(p port) bool {
		return p.info.state() != down && (p.info.state() != active || p.peerInfo.state() != active)
	})
	if waiting && time.Since(s.announced) > reminder {
		s.announce()
	}
}

// announce tells the subnet manager that a link has changed.
func (s *fabricSwitch) announce() {
	s.announced = time.Now()
	s.switchInfo[11] |= portStateChange
	own := &s.ports[0].info
	s.trap(own.lid(), own.smLID(), urgent, switchNode, 128, be.AppendUint16(nil, own.lid()))
}

func (s *fabricSwitch) receive(packet []byte, in int) {
	if len(packet) < 12+trailerLen || s.ports[in].info.state() == down {
		return
	}
	dlid := be.Uint16(packet[len(packet)-trailerLen:])
	slid := s.ports[in].peerInfo.lid()
	isSMP := packet[0] == udSend && be.Uint32(packet[4:])&0xffffff == 0 && len(packet) == headers+madLen+trailerLen
	switch out := s.route(dlid); {
	case isSMP && packet[headers+1] == directedClass:
		s.send(packet, permissive, s.direct(packet[headers:], in))
	case isSMP && out == 0:
		if s.answer(packet[headers:], in) {
			s.send(packet, dlid, in)
		}
	case isSMP, out <= ports && s.ports[in].info.state() == active && s.ports[out].info.state() >= armed:
		s.send(packet, slid, out)
	}
}

// direct takes a directed SMP one hop further, and returns its way out.
func (s *fabricSwitch) direct(smp []byte, in int) int {
	const hopPointer, hopCount, initialPath, returnPath, returning = 6, 7, 128, 192, 0x80
	switch {
	case smp[4]&returning != 0:
		smp[hopPointer] = 1
		return int(smp[returnPath+1])
	case smp[hopCount] > 1:
		smp[returnPath+1], smp[hopPointer] = byte(in), 2
		return int(smp[initialPath+2])
	}
	smp[returnPath+1] = byte(in)
	if !s.answer(smp, in) {
		return 0
	}
	smp[4] |= returning
	return in
}

func (s *fabricSwitch) send(packet []byte, slid uint16, out int) {
	if out < 1 || out > ports || s.ports[out].info.state() == down {
		return
	}
	be.PutUint16(packet[len(packet)-trailerLen:], slid)
	_, _ = s.data.WriteToUDPAddrPort(packet, netip.AddrPortFrom(s.ports[out].peer, dataPort))
}
