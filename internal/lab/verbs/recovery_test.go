//go:build lab

package verbs

import (
	"fmt"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// fault returns when its cause has been mended.
type fault struct {
	name  string
	cause func(t *testing.T, w writer)
}

// survive has faults hit the only path of a ublk device in turn, while fio verifies. Each must lead to a new login.
func survive(t *testing.T, args string, faults ...fault) {
	begin(t)
	w := startWriter(t, root, root.login(t, ublk+args))
	for _, f := range faults {
		t.Log(f.name)
		before := root.health(t).reconnects()
		f.cause(t, w)
		await(t, "a new login", func() bool { return root.health(t).reconnects() > before })
		w.awaitProgress()
	}
	w.finish()
	wantVerbs(t, 1)
	root.srpinit(t, 0, "status --check")
}

// outage is a fault that lasts until the session has noticed it. Both scripts run in the client.
func outage(name, start, mend string) fault {
	return fault{name, func(t *testing.T, _ writer) {
		defer on(t, "client", mend)
		on(t, "client", start)
		root.awaitPaths(t, 0)
	}}
}

func (f fabric) outage(name, cable string) fault {
	return fault{name, func(t *testing.T, _ writer) {
		defer f.pull(t, cable)()
		root.awaitPaths(t, 0)
	}}
}

// removal takes an adapter away, which must not wait for srpinit for ever, and brings it back.
func removal(adapter, link string) fault {
	return outage("the adapter is removed", "rdma link delete "+adapter,
		"rdma link add "+adapter+" type rxe netdev "+link)
}

// newLID restarts OpenSM with a cache that gives a port another LID. Its link stays up.
func newLID(guest, guid string) fault {
	return fault{"the " + guest + " gets a new LID", func(t *testing.T, _ writer) {
		const file = "/sys/class/infiniband/softib1/ports/1/lid"
		lid := fmt.Sprintf("%#x", number(t, on(t, guest, "echo $(($(cat "+file+") + 32))")))
		run(t, "srplab", "opensm", "off")
		on(t, "target", fmt.Sprintf("sed -i 's/^0x%s .*/0x%[1]s %[2]s %[2]s/' guid2lid", guid, lid))
		run(t, "srplab", "opensm", "on")
		on(t, guest, "until grep -qx "+lid+" "+file+"; do sleep 0.1; done")
	}}
}

// highPath shares no port with OpenSM.
const highPath = "--via softib1 " + highLine

func TestRecoveryFromAdapterEvents(t *testing.T) {
	t.Cleanup(func() { awaitActivePorts(t) })
	survive(t, highPath, infiniBand.outage("the port goes down", "13"), removal("softib1", "eth1"))
}

func TestRecoveryFromNewLIDs(t *testing.T) {
	survive(t, highPath, newLID("client", "505400fffe000103"), newLID("target", "505400fffe000102"))
}

// A connection needs no subnet manager, but a login does.
func TestRecoveryWithARestartedSM(t *testing.T) {
	const enable = "/sys/kernel/config/target/srpt/5054:00ff:fe00:0102/tpgt_1/enable"
	survive(t, highPath, fault{"the target closes the channel while OpenSM is away", func(t *testing.T, w writer) {
		func() {
			run(t, "srplab", "opensm", "off")
			defer run(t, "srplab", "opensm", "on")
			w.awaitProgress()
		}()
		on(t, "target", "until sminfo 2>&1 | grep -q MASTER; do sleep 0.2; done")
		w.awaitProgress()

		run(t, "srplab", "opensm", "off")
		defer run(t, "srplab", "opensm", "on")
		on(t, "target", "echo 0 >"+enable+"; echo 1 >"+enable)
		root.awaitPaths(t, 0)
	}})
}

func TestRecoveryOnRoCE(t *testing.T) {
	// Soft RoCE's QP1 fails for good if it sends while its interface is down. Only a new adapter can log in again.
	const mend = "ip link set eth1 up; rdma link delete rxe1; rdma link add rxe1 type rxe netdev eth1"
	survive(t, at("198.51.100.2"),
		outage("the port goes down", "ip link set eth1 down", mend),
		roce.outage("the target falls silent", roce.cables[3]),
		removal("rxe1", "eth1"))
}

func TestTakeover(t *testing.T) { testTakeover(t, infiniBand) }

func TestTakeoverOnRoCE(t *testing.T) { testTakeover(t, roce) }

func testTakeover(t *testing.T, f fabric) {
	for name, args := range map[string]string{"ublk on four paths": ublk + f.fourPaths, "nbd": nbd + pools + f.onePath} {
		t.Run(name, func(t *testing.T) {
			begin(t)
			w := startWriter(t, root, root.login(t, args))
			paths := root.health(t).Running
			on(t, "client", "pid="+daemonPID+"; kill -KILL $pid; while [ -e /proc/$pid ]; do sleep 0.1; done")
			w.finish()
			root.awaitPaths(t, paths)
			wantVerbs(t, paths)
		})
	}
}

func TestASwappedDiskIsRefused(t *testing.T) {
	begin(t)
	device := root.login(t, ublk+infiniBand.onePath).LUNs[0].Device
	tools := labtest.LUNTools(lowGroup)
	on(t, "target", tools+"mk other 1024 5b1ab0ff; echo 0 >enable; unmap 0; map 0 other; echo 1 >enable")
	defer on(t, "target", tools+"unmap 0; map 0 disk0; rmdir $core/other; rm /run/guest/other.img")
	exits(t, 1, "client", "dd if=/dev/urandom of="+device+" count=1 oflag=direct", "Input/output error")
	check.Equal(t, on(t, "target", "stat -c %b /run/guest/other.img"), "0\n")
	root.srpinit(t, 1, "status --check", "LUN 0 of", "has been replaced")
}
