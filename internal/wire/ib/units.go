// Package ib encodes and decodes InfiniBand packets and management datagrams.
package ib

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"time"
)

var be = binary.BigEndian

// GUID is an EUI-64 that names a node, a port or an I/O controller.
type GUID uint64

// MACGUID returns the GUID that Linux derives from a MAC address.
func MACGUID(mac [6]byte) GUID {
	return GUID(be.Uint64([]byte{mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}))
}

func (g GUID) String() string { return fmt.Sprintf("%016x", uint64(g)) }

// The vendors whose gateways need special treatment.
const (
	OUITopspin = 0x0005ad
	OUICisco   = 0x001b0d
)

// OUI returns the 24 bits that name g's vendor.
func (g GUID) OUI() uint32 { return uint32(g >> 40) }

// IsTopspinOrCisco reports whether g is of a vendor whose controllers accept only one initiator port ID from a node.
func IsTopspinOrCisco(g GUID) bool { return g.OUI() == OUITopspin || g.OUI() == OUICisco }

// GID is a port's global address. On RoCEv2 it is the IP address, with IPv4 mapped into IPv6.
type GID [16]byte

func (g GID) String() string { return hex.EncodeToString(g[:]) }

// GUID returns the low half of g, which on InfiniBand is the port's GUID.
func (g GID) GUID() GUID { return GUID(be.Uint64(g[8:])) }

// ServiceID names a listener to the connection manager.
type ServiceID uint64

func (s ServiceID) String() string { return GUID(s).String() }

type (
	// LID is a port's address within an InfiniBand subnet. RoCE has none.
	LID uint16
	// QPN is a 24-bit queue pair number.
	QPN uint32
	// RKey grants remote access to a registered buffer.
	RKey uint32
	// PKey is a partition key. Its top bit marks full membership.
	PKey uint16
)

// Values that the architecture fixes.
const (
	GSIQPN        QPN  = 1
	GSIQKey            = 0x80010000
	DefaultPKey   PKey = 0xffff
	FullMember    PKey = 0x8000
	PermissiveLID LID  = 0xffff
	// RoCEPort is the UDP port of RoCEv2.
	RoCEPort = 4791

	mask24 = 1<<24 - 1
)

// Partition returns k without its membership. Zero is no partition.
func (k PKey) Partition() PKey { return k &^ FullMember }

// SamePartition reports whether ports that hold the two keys may talk.
func SamePartition(a, b PKey) bool { return a.Partition() == b.Partition() && (a|b)&FullMember != 0 }

// PSN is a 24-bit packet sequence number.
type PSN uint32

// Add returns the PSN n packets after p.
func (p PSN) Add(n int) PSN { return (p + PSN(n)) & mask24 }

// Sub returns how far p is ahead of q; negative means behind.
func (p PSN) Sub(q PSN) int { return int(int32(p-q) << 8 >> 8) }

// Timeout is a five-bit exponent that stands for 4.096 µs × 2^n.
type Timeout uint8

// Duration returns the time that t stands for.
func (t Timeout) Duration() time.Duration { return 4096 * time.Nanosecond << (t & 31) }

// TimeoutAtLeast returns the smallest exponent that covers d.
func TimeoutAtLeast(d time.Duration) Timeout {
	t := Timeout(1) // 0 would switch an ACK timer off
	for t < 31 && t.Duration() < d {
		t++
	}
	return t
}

// MTU is a path MTU as the wire encodes it.
type MTU uint8

// The path MTUs.
const (
	MTU256 MTU = 1 + iota
	MTU512
	MTU1024
	MTU2048
	MTU4096
)

// Valid reports whether m is one of the five path MTUs.
func (m MTU) Valid() bool { return m >= MTU256 && m <= MTU4096 }

// Bytes returns the payload that one packet carries.
func (m MTU) Bytes() int { return 128 << m }

// MTUWithin returns the largest path MTU of at most n bytes, which is not Valid if none fits.
func MTUWithin(n int) MTU {
	m := MTU4096
	for m > 0 && m.Bytes() > n {
		m--
	}
	return m
}

func get24(b []byte) uint32 { return uint32(b[0])<<16 | uint32(be.Uint16(b[1:])) }

func put24(b []byte, v uint32) {
	b[0] = byte(v >> 16)
	b[1] = byte(v >> 8)
	b[2] = byte(v)
}
