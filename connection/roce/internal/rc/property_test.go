package rc

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// end is a machine with what it should do, and what it did.
type end struct {
	Machine
	wire                     []flight // towards this end, in order of arrival
	wantMessages, messages   [][]byte
	wantCompleted, completed int
}

type flight struct {
	due  time.Time
	data []byte
}

// link joins two ends, badly.
type link struct {
	t      *rapid.T
	ends   [2]end
	now    time.Time
	random *rand.Rand
	// The chance, in percent, that a packet is lost, repeated and held up.
	loss, duplication, reordering int
	// onRequest has both ends acknowledge only what asks for it, as rxe does.
	onRequest bool
}

// post queues a random operation on one end.
func (l *link) post(own, peer *end) {
	data := make([]byte,
		rapid.OneOf(rapid.SampledFrom([]int{0, 1, mtu, mtu + 1, 32 * mtu}), rapid.IntRange(0, 100*mtu)).Draw(l.t, "size"))
	for i := range data {
		data[i] = byte(l.random.Uint32())
	}
	op := operation(rapid.IntRange(0, 2).Draw(l.t, "operation"))
	if op == opSend {
		peer.wantMessages = append(peer.wantMessages, data)
		check.NoError(l.t, own.Send(data[:len(data)/3], data[len(data)/3:]))
		return
	}
	arrived, turn := make([]byte, len(data)), own.wantCompleted
	local := data
	remote := arrived
	access := connection.RemoteWrite
	start := own.Write
	if op == opRead {
		local = arrived
		remote = data
		access = connection.RemoteRead
		start = own.Read
	}
	region, err := peer.Memory.Register(remote, access)
	check.NoError(l.t, err)
	own.wantCompleted++
	check.NoError(l.t, start(region, local, func(err error) {
		check.NoError(l.t, err)
		moved, err := peer.Memory.Invalidate(region.Key) // duplicates may still be on the way
		check.NoError(l.t, err)
		check.That(l.t, own.completed == turn && moved == len(data) && bytes.Equal(arrived, data),
			"operation %d went wrong", turn)
		own.completed++
	}))
}

func (l *link) transmit(own, peer *end) {
	happens := func(percent int) bool { return l.random.IntN(100) < percent }
	for p := new(ib.Packet); own.Next(l.now, p); {
		for again := !happens(l.loss); again; again = happens(l.duplication) {
			f := flight{l.now.Add(100 * time.Microsecond), p.Append(nil)}
			if happens(l.reordering) {
				f.due = f.due.Add(time.Duration(l.random.Int64N(int64(50 * time.Millisecond))))
			}
			i, _ := slices.BinarySearchFunc(peer.wire, f.due.Add(1), func(f flight, due time.Time) int {
				return f.due.Compare(due)
			})
			peer.wire = slices.Insert(peer.wire, i, f)
		}
	}
}

// step moves to the next event, and reports whether there was one.
func (l *link) step() bool {
	var next time.Time
	for i := range l.ends {
		l.transmit(&l.ends[i], &l.ends[1-i])
	}
	for i := range l.ends {
		events := []time.Time{l.ends[i].Deadline()}
		if wire := l.ends[i].wire; len(wire) > 0 {
			events = append(events, wire[0].due)
		}
		for _, at := range events {
			if !at.IsZero() && (next.IsZero() || at.Before(next)) {
				next = at
			}
		}
	}
	if next.IsZero() {
		return false
	}
	l.now = next
	for i := range l.ends {
		l.receive(&l.ends[i])
	}
	return true
}

func (l *link) receive(e *end) {
	e.Ready = l.random.IntN(20) > 0
	for batch := 1 + l.random.IntN(40); batch > 0 && len(e.wire) > 0 && !e.wire[0].due.After(l.now); batch-- {
		var p ib.Packet
		check.NoError(l.t, p.Parse(e.wire[0].data))
		e.wire = e.wire[1:]
		before := e.responder
		if message, ok := e.Receive(l.now, &p); ok {
			e.messages = append(e.messages, bytes.Clone(message))
		}
		if r := &e.responder; l.onRequest && !p.AckReq && r.ack.Syndrome == ib.ACK {
			r.ack, r.ackPSN = before.ack, before.ackPSN
			if before.silent {
				r.ack.Syndrome = 0
			}
		}
		for c, ok := e.Completed(); ok; c, ok = e.Completed() {
			c.Done(c.Err)
		}
	}
	e.Expire(l.now)
	check.NoError(l.t, e.Err())
	check.That(l.t, !e.requester.timedOut || l.loss+l.duplication+l.reordering > 0, "a timeout on a flawless link")
}

// Whatever the link does, every operation takes effect once and in order, across the PSN's wrap.
// A failure prints the seed that repeats it.
func TestEverythingArrivesOnceAndInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		percent := rapid.SampledFrom([]int{0, 2, 10, 25})
		l := &link{
			t: t, now: t0, random: rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0)),
			loss: percent.Draw(t, "loss"), duplication: percent.Draw(t, "duplication"),
			reordering: percent.Draw(t, "reordering"),
			onRequest:  rapid.Bool().Draw(t, "on request"),
		}
		nearWrap := rapid.Custom(func(t *rapid.T) ib.PSN {
			return ib.PSN(0).Add(-rapid.IntRange(0, 300).Draw(t, "before wrap"))
		})
		psns := [2]ib.PSN{nearWrap.Draw(t, "PSN"), nearWrap.Draw(t, "PSN")}
		for i := range l.ends {
			l.ends[i].Start(Config{
				Params: connection.Params{
					SendPSN: psns[i], ReceivePSN: psns[1-i], MTU: mtu, Reads: rapid.IntRange(1, 4).Draw(t, "reads"),
					RNRRetries: rnrForever,
				},
				Window: rapid.IntRange(MinWindow, 256).Draw(t, "window"), PathTimeout: 10 * time.Minute,
			})
		}
		for range rapid.IntRange(10, 60).Draw(t, "operations") {
			i := rapid.IntRange(0, 1).Draw(t, "end")
			l.post(&l.ends[i], &l.ends[1-i])
			for range rapid.IntRange(0, 5).Draw(t, "steps") {
				l.step()
			}
		}
		for steps := 0; l.step(); steps++ {
			check.That(t, steps < 1e6, "the link never falls silent")
		}
		for i := range l.ends {
			e := &l.ends[i]
			check.That(t, slices.EqualFunc(e.messages, e.wantMessages, bytes.Equal),
				"end %d got %d of %d messages, or wrong ones", i, len(e.messages), len(e.wantMessages))
			check.Equal(t, e.completed, e.wantCompleted)
		}
	})
}

// No sequence of packets panics, or touches memory outside what is open to it.
func FuzzMachine(f *testing.F) {
	f.Add([]byte{0x0a, 0, 0, 0, 4, 4, 0x0c, 1, 1, 0, 200, 0, 0x0d, 2, 0, 0, 0, 64, 0x11, 5, 0, 0x60, 0, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		const size = 4 * mtu
		m, memory := started(), make([]byte, 5*size)
		regions := []ib.RETH{
			register(t, m, memory[size:2*size], connection.RemoteWrite),
			register(t, m, memory[3*size:4*size], connection.RemoteRead),
		}
		copy(memory[3*size:], fill(7, size))
		check.NoError(t, m.Send(fill(7, 2*mtu), nil))
		check.NoError(t, m.Read(connection.Region{}, make([]byte, 3*mtu), func(error) {}))
		for s := range slices.Chunk(script[:len(script)/6*6], 6) {
			for p := new(ib.Packet); m.Next(t0, p); {
				check.That(t, bytes.Count(p.Payload, []byte{7}) == len(p.Payload), "sent bytes that are not open: %v", p.Payload)
			}
			m.Receive(t0, &ib.Packet{
				Opcode: ib.Opcode(s[0] & 0x1f), AckReq: s[0] > 0x7f, PSN: ib.PSN(100 + s[1]%16),
				AETH:    ib.AETH{Syndrome: ib.Syndrome(s[3])},
				RETH:    part(regions[s[2]&1], int(int16(binary.BigEndian.Uint16(s[2:]))>>4), 8*int(s[4])),
				Payload: fill(1, 4*int(s[5])),
			})
		}
		check.That(t, !bytes.Contains(memory[:size], []byte{1}) && !bytes.Contains(memory[2*size:], []byte{1}),
			"wrote outside its region")
	})
}
