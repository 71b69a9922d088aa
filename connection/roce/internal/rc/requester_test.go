package rc

import (
	"bytes"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

func ack(s ib.Syndrome, psn ib.PSN) ib.Packet {
	return ib.Packet{Opcode: ib.Acknowledge, PSN: psn, AETH: ib.AETH{Syndrome: s}}
}

func TestNAKResumesWithinAMessage(t *testing.T) {
	m := started()
	check.NoError(t, m.Send(fill(1, mtu), fill(2, 2*mtu+1)))
	check.Equal(t, drain(m, t0), "00@100 01@101 01@102 02@103")
	check.Equal(t, feed(m, ack(ib.NAKSequence, 102)), "01@102 02@103")
	// Repeated, early and late.
	check.Equal(t, feed(m, ack(ib.NAKSequence, 102), ack(ib.ACK, 104), ack(ib.NAKRemoteAccess, 101)), "")
	feed(m, ack(ib.ACK, 103))
	check.That(t, m.Deadline().IsZero() && m.Err() == nil && m.Stats.Retransmitted == 2, "got %+v, %v", m.Stats, m.Err())
}

func TestWindowBoundsWhatIsInFlight(t *testing.T) {
	m := started()
	check.NoError(t, m.Write(connection.Region{}, make([]byte, 1000*mtu), nil))
	count := func(sent string) int { return len(strings.Fields(sent)) }
	check.Equal(t, count(drain(m, t0)), 64)
	check.Equal(t, count(feed(m, ack(ib.ACK, 109))), 10)
	check.Equal(t, count(feed(m, ack(ib.NAKSequence, 110))), 32)
}

func TestSilenceBacksOffAndEndsTheConnection(t *testing.T) {
	m := started()
	check.NoError(t, m.Write(connection.Region{}, make([]byte, 3*mtu), func(error) {}))
	drain(m, t0)
	var at []time.Duration
	for m.Err() == nil {
		now := m.Deadline()
		m.Expire(now.Add(-1))
		check.Equal(t, drain(m, now), "")
		m.Expire(now)
		check.That(t, drain(m, now) == "06@100" || m.Err() != nil, "no lone retransmission")
		m.Receive(now, new(ack(ib.NAKSequence, 100))) // an answer without progress does not count
		at = append(at, now.Sub(t0)/time.Millisecond)
	}
	check.DeepEqual(t, append(at[:5], at[len(at)-1]), []time.Duration{100, 300, 700, 1200, 1700, 30000})
	done, _ := m.Completed()
	check.ErrorIs(t, done.Err, connection.ErrTimeout)
}

func TestRNRPausesAndIsLimited(t *testing.T) {
	m := started()
	check.NoError(t, m.Send(nil, nil))
	drain(m, t0)
	for range 2 {
		check.Equal(t, feed(m, ack(ib.RNRNAK, 100)), "")
		check.Equal(t, m.Deadline().Sub(t0), 655360*time.Microsecond)
		m.Expire(m.Deadline())
		check.Equal(t, drain(m, t0), "04@100")
	}
	feed(m, ack(ib.RNRNAK, 100))
	check.ErrorIs(t, m.Err(), errNeverReady)
}

func TestOnlyDataCompletesARead(t *testing.T) {
	m, buf := started(), make([]byte, 2*mtu)
	response := func(psn ib.PSN) ib.Packet {
		return ib.Packet{Opcode: ib.ReadResponseMiddle, PSN: psn, Payload: fill(byte(psn), mtu)}
	}
	check.NoError(t, m.Read(connection.Region{}, buf, func(error) {}))
	check.NoError(t, m.Send(nil, nil))
	check.Equal(t, drain(m, t0), "0c@100 04@102")
	check.Equal(t, feed(m, response(100), ack(ib.ACK, 102)), "0c@101 04@102")
	_, early := m.Completed()
	feed(m, response(101))
	done, ok := m.Completed()
	check.That(t, !early && ok && done.Err == nil && bytes.Equal(buf, append(fill(100, mtu), fill(101, mtu)...)),
		"got %v", buf)

	feed(m, response(102))
	check.ErrorHas(t, m.Err(), "fits no request")
}

func TestReadsKeepToThePeersResources(t *testing.T) {
	m := started()
	for range 3 {
		check.NoError(t, m.Read(connection.Region{}, make([]byte, 4), nil))
	}
	check.Equal(t, drain(m, t0), "0c@100 0c@101")
	check.Equal(t, feed(m, ib.Packet{Opcode: ib.ReadResponseOnly, PSN: 100, Payload: fill(0, 4)}), "0c@102")
}

func TestFatalNAK(t *testing.T) {
	m := started()
	check.NoError(t, m.Send(nil, nil))
	drain(m, t0)
	feed(m, ack(ib.NAKRemoteAccess, 100))
	check.ErrorHas(t, m.Send(nil, nil), "refused access")
}

func TestABurstAsksForOneACK(t *testing.T) {
	m := started()
	asking := func() (psns []ib.PSN) {
		for p := new(ib.Packet); m.Next(t0, p); {
			if p.AckReq {
				psns = append(psns, p.PSN)
			}
		}
		return psns
	}
	for range 20 {
		check.NoError(t, m.Send(nil, nil))
	}
	check.DeepEqual(t, asking(), []ib.PSN{112, 119})
	m.Receive(t0, new(ack(ib.NAKSequence, 117)))
	check.DeepEqual(t, asking(), []ib.PSN{117, 118, 119})
}

func TestRivalsShareTheWindow(t *testing.T) {
	for rivals, want := range map[int]int{1: 64, 2: 32, 64: MinWindow} {
		m := started()
		m.ActivePeerQPs = rivals
		check.NoError(t, m.Write(connection.Region{}, make([]byte, 1000*mtu), nil))
		check.Equal(t, len(strings.Fields(drain(m, t0))), want)
	}
}

func TestTheTimerLearnsARoundTripThatHasOutgrownIt(t *testing.T) {
	m, now := started(), t0
	exchange := func(psn ib.PSN, rtt time.Duration) {
		check.NoError(t, m.Send(nil, nil))
		drain(m, now)
		now = now.Add(rtt)
		for due := m.Deadline(); due.Before(now); due = m.Deadline() {
			m.Expire(due)
			drain(m, due)
		}
		m.Receive(now, new(ack(ib.ACK, psn)))
	}
	exchange(100, time.Millisecond)
	for psn := range ib.PSN(50) {
		exchange(101+psn, 3*minRTO/2)
	}
	check.Equal(t, m.Stats.Retransmitted, 1)
}
