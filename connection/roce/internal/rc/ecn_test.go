package rc

import (
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

func TestMarksCauseCNPsAndShrinkTheReadWindow(t *testing.T) {
	m := started()
	m.rtt.add(10 * time.Millisecond)
	register(t, m, make([]byte, mtu), connection.RemoteWrite)
	before := m.ReadWindow()
	m.Congested(t0, new(ack(ib.ACK, 99)))
	check.Equal(t, drain(m, t0), "")

	m.Congested(t0, new(send(100)))
	check.Equal(t, drain(m, t0), "81@0")
	shrunk := m.ReadWindow()
	check.That(t, shrunk < before, "the window is still %d", shrunk)

	m.Congested(t0.Add(cnpInterval-1), new(send(101)))
	check.Equal(t, drain(m, t0), "")
	m.Congested(t0.Add(cnpInterval), new(send(102)))
	check.Equal(t, drain(m, t0), "81@0")
	check.Equal(t, m.ReadWindow(), shrunk)
}

func TestCNPsShrinkTheWindowsOnceInARoundTrip(t *testing.T) {
	m := started()
	m.rtt.add(10 * time.Millisecond)
	cnp := ib.Packet{Opcode: ib.CNP}
	check.Equal(t, feed(m, cnp, cnp), "")
	check.NoError(t, m.Write(connection.Region{}, make([]byte, 1000*mtu), nil))
	check.Equal(t, len(strings.Fields(drain(m, t0))), 32)
	once := m.ResponseWindow()
	m.Receive(t0.Add(11*time.Millisecond), &cnp)
	check.That(t, m.ResponseWindow() > 0 && m.ResponseWindow() < once, "from %d to %d", once, m.ResponseWindow())
}
