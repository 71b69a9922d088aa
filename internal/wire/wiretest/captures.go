// Package wiretest gives the codecs' tests bytes that they did not produce, and the checks that they share.
//
// The captures come from the lab. Packets from 192.0.2.1 and 2001:db8::1 are
// those of a probe that shares no code with srpinit; all others are Linux 6.12's, or OpenSM's.
package wiretest

import (
	"embed"
	"net/netip"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

//go:embed captures/*.pcap
var captures embed.FS

// The captures.
const (
	// Session is ib_srp at 192.0.2.3 with ib_srpt: login, scan, immediate and RDMA writes, a read, logout.
	Session = "kernel-session"
	// Rejected is a login that ib_srpt refuses for want of an ACL.
	Rejected = "kernel-login-rejected"
	// Management is the three device management queries, each followed by ib_srpt's answer.
	Management = "device-management"
	// IPv6 is an RMPP transfer.
	IPv6 = "kernel-rmpp-ipv6"
)

// Frame is a captured RoCEv2 packet.
type Frame struct {
	Flow ib.Flow
	// ID is the IPv4 identification.
	ID       uint16
	Datagram []byte
	Packet   ib.Packet
}

// Frames returns a capture's packets.
func Frames(t testing.TB, name string) (frames []Frame) {
	t.Helper()
	file, err := captures.Open("captures/" + name + ".pcap")
	check.NoError(t, err)
	defer file.Close()
	reader, err := pcapgo.NewReader(file)
	check.NoError(t, err)
	for p := range gopacket.NewPacketSource(reader, reader.LinkType()).Packets() {
		udp, ok := p.TransportLayer().(*layers.UDP)
		check.That(t, ok, "%s holds a packet that is not UDP", name)
		hosts := p.NetworkLayer().NetworkFlow()
		src, _ := netip.AddrFromSlice(hosts.Src().Raw())
		dst, _ := netip.AddrFromSlice(hosts.Dst().Raw())
		f := Frame{
			Flow: ib.Flow{
				Src: netip.AddrPortFrom(src, uint16(udp.SrcPort)), Dst: netip.AddrPortFrom(dst, uint16(udp.DstPort)),
			},
			Datagram: udp.Payload,
		}
		if ip, ok := p.NetworkLayer().(*layers.IPv4); ok {
			f.ID = ip.Id
		}
		check.NoError(t, f.Packet.Parse(f.Datagram))
		frames = append(frames, f)
	}
	check.That(t, len(frames) > 0, "%s is empty", name)
	return frames
}

// MADs returns a capture's management datagrams.
func MADs(t testing.TB, name string) (mads []ib.MAD) {
	t.Helper()
	for _, f := range Frames(t, name) {
		if f.Packet.Opcode == ib.UDSendOnly {
			var m ib.MAD
			check.NoError(t, m.Parse(f.Packet.Payload))
			mads = append(mads, m)
		}
	}
	return mads
}

// OpenSM returns what OpenSM 3.3.23 sent in iblab: an InformInfo, four segments of NodeRecords,
// a PathRecord, Reports of traps 65, 64 and 144, a ClassPortInfo and a table of PortInfoRecords.
func OpenSM(t testing.TB) (mads []ib.MAD) {
	t.Helper()
	file, err := captures.ReadFile("captures/opensm.pcap")
	check.NoError(t, err)
	const fileHeader, before, after = 24, 16 + 16 + 8 + 12 + 8, 4 + 2 // pcap, ERF, LRH, BTH, DETH; ICRC, VCRC
	for record := range slices.Chunk(file[fileHeader:], before+ib.MADLen+after) {
		var m ib.MAD
		check.NoError(t, m.Parse(record[before:]))
		mads = append(mads, m)
	}
	return mads
}

// Exchange is one command of the Session capture.
type Exchange struct {
	Command, DataIn, Response []byte
}

// Exchanges returns the Session capture's commands, in the order of their responses.
func Exchanges(t testing.TB) (exchanges []Exchange) {
	t.Helper()
	const tagAt, tagEnd = 8, 16
	commands := make(map[string][]byte)
	var message, data []byte
	for _, f := range Frames(t, Session) {
		switch p := f.Packet; {
		case p.Opcode >= ib.WriteFirst && p.Opcode <= ib.WriteOnly:
			data = append(data, p.Payload...)
		case p.Opcode == ib.SendFirst:
			message = append(message, p.Payload...)
		case p.Opcode != ib.SendLast && p.Opcode != ib.SendOnly:
		case f.Flow.Src.Addr().String() == "192.0.2.3":
			message = append(message, p.Payload...)
			commands[string(message[tagAt:tagEnd])], message = message, nil
		default:
			exchanges = append(exchanges, Exchange{commands[string(p.Payload[tagAt:tagEnd])], data, p.Payload})
			data = nil
		}
	}
	return exchanges
}
