package rc

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

const mtu = 256

var t0 = time.Unix(1, 0)

// started returns a machine whose PSNs start at 100 in both directions.
func started() *Machine {
	m := &Machine{Ready: true}
	m.Start(Config{
		Params: connection.Params{SendPSN: 100, ReceivePSN: 100, MTU: mtu, Reads: 2, RNRRetries: 2}, Window: 64,
		PathTimeout: 30 * time.Second,
	})
	return m
}

func fill(b byte, n int) []byte { return bytes.Repeat([]byte{b}, n) }

// drain describes what m sends, as opcode@PSN or, for an acknowledgement, !syndrome@PSN.
func drain(m *Machine, now time.Time) string {
	var sent []string
	for p := new(ib.Packet); m.Next(now, p); {
		if p.Opcode == ib.Acknowledge {
			sent = append(sent, fmt.Sprintf("!%02x@%d", uint8(p.AETH.Syndrome), p.PSN))
		} else {
			sent = append(sent, fmt.Sprintf("%02x@%d", uint8(p.Opcode), p.PSN))
		}
	}
	return strings.Join(sent, " ")
}

// feed gives m a batch of packets, and describes its answer.
func feed(m *Machine, packets ...ib.Packet) string {
	for _, p := range packets {
		m.Receive(t0, &p)
	}
	return drain(m, t0)
}

func send(psn ib.PSN) ib.Packet { return ib.Packet{Opcode: ib.SendOnly, AckReq: true, PSN: psn} }

func register(t *testing.T, m *Machine, buf []byte, access connection.Access) ib.RETH {
	t.Helper()
	region, err := m.Memory.Register(buf, access)
	check.NoError(t, err)
	return ib.RETH(region)
}

func part(r ib.RETH, offset, length int) ib.RETH {
	return ib.RETH{Addr: r.Addr + uint64(offset), Key: r.Key, Len: uint32(length)}
}

func TestZeroLengthWriteNeedsNoKey(t *testing.T) {
	check.Equal(t, feed(started(), ib.Packet{Opcode: ib.WriteOnly, AckReq: true, PSN: 100}), "!1f@100")
}

func TestOneACKCoversABatchAndTwoNAKsAGap(t *testing.T) {
	m := started()
	check.Equal(t, feed(m, send(100), send(101)), "!1f@101")
	check.Equal(t, feed(m, send(103), send(104)), "!60@102 !60@102")
	check.Equal(t, feed(m, send(105), ib.Packet{Opcode: ib.CNP, PSN: 102}), "")
	check.Equal(t, feed(m, send(102), send(104)), "!60@103 !60@103")
}

func TestDuplicateIsAcknowledgedButNotApplied(t *testing.T) {
	m, buf := started(), make([]byte, 4)
	write := ib.Packet{
		Opcode: ib.WriteOnly, AckReq: true, PSN: 100, RETH: register(t, m, buf, connection.RemoteWrite), Payload: fill(1, 4),
	}
	feed(m, write, send(101))
	write.Payload = fill(2, 4)
	check.Equal(t, feed(m, write), "!1f@101")
	_, delivered := m.Receive(t0, new(send(101)))
	check.That(t, !delivered && bytes.Equal(buf, fill(1, 4)), "a duplicate took effect")
}

func TestUnreadyReceiverSendsRNR(t *testing.T) {
	m := started()
	m.Ready = false
	check.Equal(t, feed(m, send(100), send(101)), "!2e@100")
	m.Ready = true
	check.Equal(t, feed(m, send(100), send(101)), "!1f@101")
}

func TestReadIsServedAgainFromAnywhere(t *testing.T) {
	m := started()
	region := register(t, m, fill(7, 3*mtu), connection.RemoteRead)
	read := func(psn ib.PSN, r ib.RETH) ib.Packet { return ib.Packet{Opcode: ib.ReadRequest, PSN: psn, RETH: r} }
	check.Equal(t, feed(m, send(100), read(101, region)), "0d@101 0e@102 0f@103")
	// A peer that goes back gets the first packet a second time.
	check.Equal(t, feed(m, read(102, part(region, mtu, 2*mtu))), "0d@102 0f@103 0d@102")
	check.Equal(t, feed(m, read(103, part(region, 2*mtu, mtu))), "10@103 10@103")
	check.Equal(t, feed(m, read(103, region)), "") // it would run into PSNs not yet used

	// An ACK here could complete rxe's READ without its data, or break its next response.
	check.Equal(t, feed(m, send(100)), "")
	check.Equal(t, feed(m, read(101, region)), "0d@101 "+probeText+" 0e@102 0f@103 0d@101")
	check.Equal(t, feed(m, send(100)), "")
	check.Equal(t, feed(m, send(100)), "!1f@100")

	moved, err := m.Memory.Invalidate(region.Key)
	check.That(t, moved == 3*mtu && err == nil, "got %d, %v", moved, err)
	check.Equal(t, feed(m, read(101, region), send(104)), "!1f@104")
}

func TestKeyIsGoodOnlyForItsRangeDirectionAndLifetime(t *testing.T) {
	const size = 2 * mtu
	for name, misuse := range map[string]func(m *Machine, own, opposite ib.RETH) ib.RETH{
		"before":    func(_ *Machine, r, _ ib.RETH) ib.RETH { return part(r, -1, 4) },
		"after":     func(_ *Machine, r, _ ib.RETH) ib.RETH { return part(r, size-3, 4) },
		"far after": func(_ *Machine, r, _ ib.RETH) ib.RETH { return part(r, 1<<62, 4) },
		"direction": func(_ *Machine, _, r ib.RETH) ib.RETH { return part(r, 0, 4) },
		"other key": func(_ *Machine, r, other ib.RETH) ib.RETH { return ib.RETH{Addr: other.Addr, Key: r.Key, Len: 4} },
		"revoked": func(m *Machine, r, _ ib.RETH) ib.RETH {
			_, _ = m.Memory.Invalidate(r.Key)
			_, _ = m.Memory.Register(make([]byte, size), connection.RemoteWrite)
			return part(r, 0, 4)
		},
	} {
		for _, op := range []ib.Opcode{ib.WriteOnly, ib.ReadRequest} {
			m, memory := started(), make([]byte, 4*size)
			own := register(t, m, memory[size:2*size], connection.RemoteWrite)
			opposite := register(t, m, memory[2*size:3*size], connection.RemoteRead)
			p := ib.Packet{Opcode: op, PSN: 100, Payload: fill(1, 4)}
			if op == ib.ReadRequest {
				own, opposite, p.Payload = opposite, own, nil
			}
			p.RETH = misuse(m, own, opposite)
			got := feed(m, p)
			check.That(t, got == "!62@100" && m.Err() != nil && !bytes.Contains(memory, []byte{1}),
				"%s, opcode %d: answered %q", name, op, got)
		}
	}
}

func TestRevocationStopsATransferUnderWay(t *testing.T) {
	m, buf := started(), make([]byte, 2*mtu)
	region := register(t, m, buf, connection.RemoteWrite)
	feed(m, ib.Packet{Opcode: ib.WriteFirst, PSN: 100, RETH: region, Payload: fill(1, mtu)})
	moved, _ := m.Memory.Invalidate(region.Key)
	check.Equal(t, feed(m, ib.Packet{Opcode: ib.WriteLast, PSN: 101, Payload: fill(2, mtu)}), "!62@101")
	check.That(t, moved == mtu && buf[mtu] == 0, "moved %d", moved)

	m = started()
	region = register(t, m, buf, connection.RemoteRead)
	m.Receive(t0, &ib.Packet{Opcode: ib.ReadRequest, PSN: 100, RETH: region})
	m.Next(t0, new(ib.Packet))
	_, _ = m.Memory.Invalidate(region.Key)
	check.Equal(t, drain(m, t0), "")
}

func TestMovedCountsOnlyBytesWithoutAGap(t *testing.T) {
	for want, offsets := range map[int][]int{0: {4, 8}, 4: {0, 8, 0, 12}, 16: {12, 4, 0, 8}} {
		m := started()
		region := register(t, m, make([]byte, 16), connection.RemoteWrite)
		for i, offset := range offsets {
			feed(m, ib.Packet{Opcode: ib.WriteOnly, PSN: ib.PSN(100 + i), RETH: part(region, offset, 4), Payload: fill(1, 4)})
		}
		moved, _ := m.Memory.Invalidate(region.Key)
		check.Equal(t, moved, want)
	}
}

func TestInvalidRequestsEndTheConnection(t *testing.T) {
	full := fill(0, mtu)
	endless := []ib.Packet{{Opcode: ib.SendFirst, Payload: full}}
	for range MaxMessage / mtu {
		endless = append(endless, ib.Packet{Opcode: ib.SendMiddle, Payload: full})
	}
	for name, packets := range map[string][]ib.Packet{
		"Middle first":     {{Opcode: ib.SendMiddle, Payload: full}},
		"First twice":      {{Opcode: ib.SendFirst, Payload: full}, {Opcode: ib.SendFirst, Payload: full}},
		"mixed kinds":      {{Opcode: ib.SendFirst, Payload: full}, {Opcode: ib.WriteLast, Payload: full}},
		"READ in a SEND":   {{Opcode: ib.SendFirst, Payload: full}, {Opcode: ib.ReadRequest}},
		"short First":      {{Opcode: ib.SendFirst, Payload: full[1:]}},
		"empty Last":       {{Opcode: ib.SendFirst, Payload: full}, {Opcode: ib.SendLast}},
		"over the MTU":     {{Opcode: ib.SendOnly, Payload: fill(0, mtu+1)}},
		"WRITE over RETH":  {{Opcode: ib.WriteOnly, Payload: full}},
		"WRITE under RETH": {{Opcode: ib.WriteOnly, RETH: ib.RETH{Len: 8}, Payload: full[:4]}},
		"atomic":           {{Opcode: 0x13}},
		"endless message":  endless,
	} {
		for i := range packets {
			packets[i].PSN = ib.PSN(100 + i)
		}
		m := started()
		got := feed(m, packets...)
		check.That(t, got == fmt.Sprintf("!61@%d", 99+len(packets)) && m.Err() != nil, "%s: answered %q", name, got)
	}
}
