//go:build verbs && lab

// These tests need an adapter. TestTransportOnRoCE in internal/lab/verbs runs them in a guest, and is their peer.

package verbs_test

import (
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"testing"

	"go.uber.org/goleak"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/transporttest"
	"github.com/srpinit/srpinit/mad"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// inEachMode runs a test with memory windows, and without.
func inEachMode(t *testing.T, test func(*testing.T, transporttest.Transport)) {
	if _, err := os.Stat("/run/guest"); err != nil {
		t.Skip("this is not the lab's client")
	}
	for _, mode := range []struct {
		name, local, peer, silent string
		windows                   bool
	}{
		{"windows", "192.0.2.3", "192.0.2.1", "192.0.2.99", true},
		{"pools", "2001:db8::3", "2001:db8::1", "2001:db8::99", false},
	} {
		t.Run(mode.name, func(t *testing.T) {
			const memory = 4 << 20
			d := verbs.NewDialer(netip.MustParseAddr(mode.local), verbs.Config{Memory: memory, NoWindows: !mode.windows})
			test(t, transporttest.Transport{
				Dialer: d, SharesKeys: !mode.windows, Memory: memory,
				IgnoresRanges: true, // rdma_rxe checks only the range of the memory below a window
				Peer:          mad.Addr{GID: netip.MustParseAddr(mode.peer).As16()},
				Silent:        mad.Addr{GID: netip.MustParseAddr(mode.silent).As16()},
			})
			check.Equal(t, d.Windows(), mode.windows)
		})
	}
}

func TestTransport(t *testing.T) { inEachMode(t, transporttest.Run) }

func TestTheSearchForANeighbourEndsBeforeTheDial(t *testing.T) {
	inEachMode(t, func(t *testing.T, tr transporttest.Transport) {
		tr.Reconnect(t, 0) // a neighbour that answers is found
		_, _, err := tr.Dialer.Dial(t.Context(), tr.Silent, connection.PortService(1), nil)
		check.ErrorHas(t, err, "the kernel finds no path")
	})
}

func TestATransferAllocatesNothing(t *testing.T) {
	inEachMode(t, func(t *testing.T, tr transporttest.Transport) { check.Equal(t, tr.Allocations(t), 0) })
}

func TestATransferTakesOneCallOfCEachWay(t *testing.T) {
	inEachMode(t, func(t *testing.T, tr transporttest.Transport) {
		const (
			transfers = 3000
			others    = 600 // the handshake, each window's first use and the timer
		)
		before := runtime.NumCgoCall()
		tr.Load(t, transfers)
		calls := runtime.NumCgoCall() - before
		t.Logf("%d calls for %d transfers", calls, transfers)
		check.That(t, calls <= 2*transfers+others, "that is too many")
	})
}

func TestReconnectsLeakNothing(t *testing.T) {
	inEachMode(t, func(t *testing.T, tr transporttest.Transport) {
		tr.Reconnect(t, 0) // librdmacm keeps the adapter open
		before := heldResources(t)
		for n := range 100 {
			tr.Reconnect(t, n)
		}
		check.DeepEqual(t, heldResources(t), before)
	})
}

// resources is what the process holds in the kernel.
type resources struct {
	Descriptors      int
	Pinned, Adapters string
}

func heldResources(t *testing.T) resources {
	descriptors, err := os.ReadDir("/proc/self/fd")
	check.NoError(t, err)
	status, err := os.ReadFile("/proc/self/status")
	check.NoError(t, err)
	adapters, err := exec.CommandContext(t.Context(), "rdma", "resource").Output()
	check.NoError(t, err)
	return resources{len(descriptors), string(regexp.MustCompile(`VmPin:.*`).Find(status)), string(adapters)}
}
