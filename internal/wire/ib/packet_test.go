package ib_test

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/wiretest"
)

func TestPacketFields(t *testing.T) {
	frames := wiretest.Frames(t, wiretest.Session)
	wiretest.Golden(t, frames[3].Datagram, 32, ib.Packet{
		Opcode: ib.WriteOnly, AckReq: true, PKey: 0xffff, DestQP: 0x11, PSN: 15557360,
	})
	wiretest.Golden(t, frames[4].Datagram, 20, ib.Packet{
		Opcode: ib.Acknowledge, PKey: 0xffff, DestQP: 0x11, PSN: 15557360, AETH: ib.AETH{Syndrome: ib.ACK, MSN: 1},
	})
	check.Equal(t, frames[7].Packet.RETH, ib.RETH{Addr: 0xff1d94723f931200, Key: 0x30c, Len: 36})
	check.Equal(t, frames[0].Packet.DETH, ib.DETH{QKey: ib.GSIQKey, SrcQP: 1})
	check.ErrorIs(t, new(ib.Packet).Parse(frames[7].Datagram[:66]), wire.ErrMalformed)
}

// Every packet that Linux sent is rebuilt to the byte, ICRC included, and passes the check without its IPv4 ID.
func TestLinuxPacketsAreReproduced(t *testing.T) {
	var icrc ib.ICRC
	for _, name := range []string{wiretest.Session, wiretest.Rejected, wiretest.IPv6} {
		for i, f := range wiretest.Frames(t, name) {
			check.That(t, icrc.Check(f.Flow, f.Datagram), "%s: packet %d fails its ICRC", name, i+1)
			if f.Flow.Src.Port() == ib.RoCEPort { // the probe sets a bit that we do not
				continue
			}
			rebuilt := f.Packet.Append(nil)
			icrc.Seal(f.Flow, f.ID, rebuilt)
			check.That(t, bytes.Equal(rebuilt, f.Datagram) && f.Packet.Len() == len(rebuilt), "%s: packet %d differs", name, i+1)
			sent := bytes.Repeat([]byte{0xee}, len(rebuilt)) // the data path encodes into used memory
			icrc.Encode(f.Flow, f.ID, &f.Packet, sent)
			check.That(t, bytes.Equal(sent, f.Datagram), "%s: packet %d is sent differently", name, i+1)
		}
	}
}

func TestICRCAcceptsEveryIPv4ID(t *testing.T) {
	f := wiretest.Frames(t, wiretest.Session)[0]
	var icrc ib.ICRC
	for id := range 1 << 16 {
		icrc.Seal(f.Flow, uint16(id), f.Datagram)
		check.That(t, icrc.Check(f.Flow, f.Datagram), "ID %d is refused", id)
	}
}

// Of all wrong ICRCs, IPv4 lets through about one in 2¹⁶, and IPv6 none.
func TestICRCStrength(t *testing.T) {
	const trials = 1 << 21
	for name, want := range map[string][2]int{wiretest.Session: {16, 64}, wiretest.IPv6: {0, 0}} {
		f := wiretest.Frames(t, name)[1]
		random := rand.New(rand.NewPCG(1, 2))
		missed := 0
		var icrc ib.ICRC
		for range trials {
			f.Datagram[20+random.IntN(len(f.Datagram)-20)] ^= byte(1 + random.IntN(255))
			if icrc.Check(f.Flow, f.Datagram) {
				missed++
			}
		}
		check.That(t, missed >= want[0] && missed <= want[1], "%s: %d of %d damaged packets passed", name, missed, trials)
	}
}

func TestICRCIgnoresOnlyCongestionMarks(t *testing.T) {
	f := wiretest.Frames(t, wiretest.Session)[0]
	var icrc ib.ICRC
	for bit := range 8 * len(f.Datagram) {
		f.Datagram[bit/8] ^= 1 << (bit % 8)
		check.That(t, icrc.Check(f.Flow, f.Datagram) == (bit/8 == 4), "wrong verdict on bit %d", bit)
		f.Datagram[bit/8] ^= 1 << (bit % 8)
	}
	check.That(t, !icrc.Check(ib.Flow{Src: f.Flow.Dst, Dst: f.Flow.Src}, f.Datagram), "the addresses are not covered")
}

func TestUnits(t *testing.T) {
	check.Equal(t, ib.PSN(0xffffff).Add(2), 1)
	check.Equal(t, ib.PSN(0).Add(-1), 0xffffff)
	check.Equal(t, ib.PSN(1).Sub(0xffffff), 2)
	check.Equal(t, ib.PSN(0xffffff).Sub(1), -2)
	check.Equal(t, ib.Timeout(14).Duration().Round(time.Millisecond), 67*time.Millisecond)
	check.Equal(t, ib.TimeoutAtLeast(500*time.Millisecond), 17)
	check.Equal(t, ib.MTUWithin(1500-ib.LinkOverhead).Bytes(), 1024)
	check.Equal(t, ib.MTUWithin(9000-ib.LinkOverhead).Bytes(), 4096)
	check.Equal(t, ib.MTUWithin(255).Valid(), false)
	check.Equal(t, ib.SamePartition(0xffff, 0x7fff) && !ib.SamePartition(0x7fff, 0x7fff) &&
		!ib.SamePartition(0xffff, 0x8001), true)
	for code, micros := range map[ib.Syndrome]int64{0: 655360, 1: 10, 2: 20, 3: 30, 5: 60, 14: 1280, 31: 491520} {
		check.Equal(t, (ib.RNRNAK | code).RNRDelay().Microseconds(), micros)
	}
}

func FuzzPacket(f *testing.F) {
	frames := wiretest.Frames(f, wiretest.Session)
	for _, i := range []int{0, 3, 4, 5, 534, 535} {
		f.Add(frames[i].Datagram)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		new(ib.ICRC).Check(frames[0].Flow, b)
		wiretest.Stable[ib.Packet](t, b)
	})
}
