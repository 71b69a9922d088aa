package rc

import (
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// The probe of a machine that has sent no request, and its answer.
const probeText = "04@99"

var probeAnswer = ack(ib.ACK, 99)

// asked returns a machine with a window of that many packets, and the READ of 1000 packets that it has received.
func asked(t *testing.T, window int) (*Machine, ib.Packet) {
	t.Helper()
	m := started()
	m.pacer.window.size = window * mtu
	region := register(t, m, make([]byte, 1000*mtu), connection.RemoteRead)
	read := ib.Packet{Opcode: ib.ReadRequest, PSN: 100, RETH: region}
	m.Receive(t0, &read)
	return m, read
}

// goBack returns read as a peer repeats it, which has received that many packets.
func goBack(read ib.Packet, received int) ib.Packet {
	read.PSN = read.PSN.Add(received)
	read.RETH = part(read.RETH, received*mtu, int(read.RETH.Len)-received*mtu)
	return read
}

func responses(sent string) int { return len(strings.Fields(sent)) - strings.Count(sent, probeText) }

func TestAnswersToProbesReleaseResponses(t *testing.T) {
	m, _ := asked(t, 8)
	check.Equal(t, drain(m, t0), "0d@100 0e@101 04@99 0e@102 0e@103 04@99 0e@104 0e@105 04@99 0e@106 0e@107 04@99")
	check.Equal(t, feed(m, probeAnswer), "0e@108 0e@109 04@99")
	check.Equal(t, m.Stats, Stats{})

	// The ACK of a later request stands for all four answers.
	check.NoError(t, m.Send(nil, nil))
	check.Equal(t, drain(m, t0), "04@100")
	check.Equal(t, strings.Count(feed(m, ack(ib.ACK, 100)), "0e@"), 8)
}

func TestAProbeIsAnsweredAndNotDelivered(t *testing.T) {
	m, _ := asked(t, 4)
	peer, p := started(), new(ib.Packet)
	for m.Next(t0, p) {
		if p.Opcode == ib.SendOnly {
			_, delivered := peer.Receive(t0, p)
			check.That(t, !delivered, "a probe was taken for a message")
		}
	}
	check.Equal(t, drain(peer, t0), "!1f@99 !1f@99 !1f@99 !1f@99")
}

func TestALateAnswerReleasesNothing(t *testing.T) {
	m, _ := asked(t, 1)
	check.Equal(t, responses(drain(m, t0)), 1)
	m.Expire(m.Deadline())
	check.Equal(t, responses(drain(m, t0)), 1)
	check.Equal(t, feed(m, probeAnswer), "")
	check.Equal(t, responses(feed(m, probeAnswer)), 1)
}

func TestALostProbeCostsTwoTimeouts(t *testing.T) {
	m, _ := asked(t, 1)
	drain(m, t0)
	m.Expire(m.Deadline())
	drain(m, t0)
	check.Equal(t, feed(m, probeAnswer), "")
	m.Expire(m.Deadline())
	drain(m, t0)
	for range 3 {
		check.Equal(t, responses(feed(m, probeAnswer)), 1)
	}
}

func TestAPeerThatIgnoresProbesGetsItsData(t *testing.T) {
	m, _ := asked(t, 8)
	m.rtt.add(time.Millisecond)
	sent, now := responses(drain(m, t0)), t0
	for !m.Deadline().IsZero() {
		now = m.Deadline()
		m.Expire(now)
		sent += responses(drain(m, now))
	}
	check.Equal(t, sent, 1000)
	check.Equal(t, now.Sub(t0), (1000/8-1)*minRTO)
}

func TestARepeatedReadShrinksTheWindowOnce(t *testing.T) {
	m, read := asked(t, 10)
	next := ib.Packet{Opcode: ib.ReadRequest, PSN: 1100, RETH: part(read.RETH, 0, mtu)}
	feed(m, next)
	feed(m, goBack(read, 3), next)
	check.Equal(t, m.ResponseWindow(), 7*mtu)
}

func TestLossInBothDirectionsIsNoCongestion(t *testing.T) {
	for lossy, want := range map[bool]int{false: 7 * mtu, true: 10 * mtu} {
		m, read := asked(t, 10)
		if lossy {
			feed(m, send(1105))
		}
		feed(m, goBack(read, 20))
		check.Equal(t, m.ResponseWindow(), want)
	}
}

func TestALossAtTheLeastWindowWaitsForSilence(t *testing.T) {
	m, read := asked(t, 1)
	drain(m, t0)
	check.Equal(t, feed(m, goBack(read, 0), probeAnswer, probeAnswer), "")
	m.Expire(m.Deadline())
	check.Equal(t, drain(m, t0), "0d@100 04@99")
}

func TestAPeerThatAsksAgainWhileWeWaitIsAnswered(t *testing.T) {
	m, read := asked(t, 1)
	drain(m, t0)
	for range 3 {
		check.Equal(t, feed(m, goBack(read, 0)), "")
		check.Equal(t, feed(m, goBack(read, 0)), "0d@100 04@99")
	}
}

func TestAPeerThatStopsAnsweringProbesIsNotKeptWaitingLonger(t *testing.T) {
	m, read := asked(t, 1)
	m.rtt.add(time.Millisecond)
	drain(m, t0)
	feed(m, probeAnswer)
	now := t0
	for range 8 {
		now = m.Deadline()
		m.Expire(now)
		drain(m, now)
	}
	check.Equal(t, m.Deadline().Sub(now), maxRTO)
	m.Receive(now, &ib.Packet{Opcode: ib.ReadRequest, PSN: 1100, RETH: part(read.RETH, 0, mtu)})
	drain(m, now)
	check.Equal(t, m.Deadline().Sub(now), minRTO)
}

func TestAnOpenWindowNeedsNoProbes(t *testing.T) {
	m, _ := asked(t, 64)
	sent := drain(m, t0)
	check.That(t, responses(sent) == 1000 && !strings.Contains(sent, probeText), "it sent %.100s", sent)
}
