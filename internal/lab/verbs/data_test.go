//go:build lab

package verbs

import (
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// The arguments of a login that choose the frontend, with only LUN 0.
const (
	ublk   = "--lun 0 --frontend ublk "
	nbd    = "--lun 0 --frontend nbd "
	socket = "--lun 0 --socket " + userDir + "/disk.sock "
	// pools keeps a session from using memory windows.
	pools = "--set verbs.windows=false "
)

// wantVerbs checks that a process has so many connections, and that ib_srp has none.
func wantVerbs(t *testing.T, connections int) {
	t.Helper()
	out := on(t, "client", "rdma resource show qp | grep -c 'type RC .* pid ' || true")
	check.Equal(t, number(t, out), connections)
	check.Equal(t, on(t, "client", "ls /sys/class/scsi_host"), "")
}

// verify logs in on one path, and has fio verify it.
func verify(t *testing.T, u user, args string) {
	t.Helper()
	begin(t)
	s := u.login(t, args)
	wantVerbs(t, 1)
	startWriter(t, u, s).finish()
	check.Equal(t, u.health(t).reconnects(), 0)
	u.srpinit(t, 0, "logout --all")
	wantVerbs(t, 0)
}

func TestSmokeVerbs(t *testing.T) { verify(t, root, ublk+infiniBand.onePath) }

func TestABareAddressIsDiscoveredOnRoCE(t *testing.T) { verify(t, root, ublk+"192.0.2.2:5555") }

func TestFrontendsAndMemory(t *testing.T) { testFrontendsAndMemory(t, infiniBand) }

func TestFrontendsAndMemoryOnRoCE(t *testing.T) { testFrontendsAndMemory(t, roce) }

// The tests of cables have ublk and a socket with windows.
func testFrontendsAndMemory(t *testing.T, f fabric) {
	t.Run("nbd", func(t *testing.T) { verify(t, root, nbd+f.onePath) })
	t.Run("ublk with pools", func(t *testing.T) { verify(t, root, ublk+pools+f.onePath) })
	t.Run("socket with pools", func(t *testing.T) { verify(t, nobody, socket+pools+f.onePath) })
}

func TestCablesUnderUblk(t *testing.T) { testCables(t, infiniBand, root, ublk) }

func TestCablesUnderASocket(t *testing.T) { testCables(t, infiniBand, nobody, socket) }

func TestCablesUnderUblkOnRoCE(t *testing.T) { testCables(t, roce, root, ublk) }

func TestCablesUnderASocketOnRoCE(t *testing.T) { testCables(t, roce, nobody, socket) }

func testCables(t *testing.T, f fabric, u user, frontend string) {
	begin(t)
	s := u.login(t, frontend+f.fourPaths)
	check.Equal(t, u.health(t).Running, 4)
	wantVerbs(t, 4)
	w := startWriter(t, u, s)
	for _, cable := range f.cables {
		t.Log("pulling", cable)
		plug := f.pull(t, cable)
		u.awaitPaths(t, 2)
		w.awaitProgress()
		plug()
		u.awaitPaths(t, 4)
	}
	w.finish()
	wantVerbs(t, 4)
}
