//go:build lab

package ib

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/srpinit/srpinit/internal/localport/simport"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/mad"
)

const large = "-n 1000 -t 500"

func wantLines(t testing.TB, got outcome, want string) {
	t.Helper()
	check.DeepEqual(t, strings.Split(got.stdout, "\n"), strings.Split(want, "\n"))
	check.Equal(t, got.stderr, "")
}

func TestSmokeListEqualsIbsrpdm(t *testing.T) {
	l := start(t, large)
	want := l.tool("ibsrpdm", "-c").stdout
	check.Equal(t, strings.Count(want, "\n"), 500)
	for _, method := range []string{"auto", "mask", "nodes"} {
		wantLines(t, l.list("-c", "--set", "discovery.method="+method), want)
	}
}

func TestListUnderLoss(t *testing.T) {
	l := start(t, large)
	want := l.tool("ibsrpdm", "-c").stdout
	for _, hideCapability := range []bool{false, true} {
		var sentLost, receivedLost, nodeRecords atomic.Int64
		subnet, stop := l.relay(502, func(sent bool, m []byte) bool {
			switch isSA, attribute := m[1] == 3, m[17]; {
			case isSA && attribute == 0x01 && hideCapability:
				m[58] &^= 0x20
			case isSA && attribute == 0x11:
				nodeRecords.Add(1)
			}
			lost := rand.N(100) < 5
			if lost && sent {
				sentLost.Add(1)
			} else if lost {
				receivedLost.Add(1)
			}
			return !lost
		})
		got := l.run(subnet, program, "list", "-c", "--via", "sim:2")
		stop()
		wantLines(t, got, want)
		t.Logf("%v, losing %d and %d datagrams", got.elapsed, sentLost.Load(), receivedLost.Load())
		check.That(t, sentLost.Load() > 0 && receivedLost.Load() > 0, "the scan met no loss")
		check.Equal(t, nodeRecords.Load() > 0, hideCapability)
	}
}

func TestSmokeVariedTargetsAndTrace(t *testing.T) {
	l := start(t, "-t 42 -v")
	want := l.tool("ibsrpdm", "-c").stdout
	check.That(t, strings.Contains(want, "io_class=ff00") && strings.Contains(want, "id_ext=0402C903"), "got %s", want)
	wantLines(t, l.list("-c", "--trace", "scan.pcap"), want)

	decoded := l.run("/usr/bin/tshark", "-r", "scan.pcap").stdout
	for _, part := range []string{
		"SubnAdmGetResp(ClassPortInfo)", "SubnAdmGetTableResp(PortInfoRecord)", "SubnAdmGet(PathRecord)", "LID: 44 ",
	} {
		check.That(t, strings.Contains(decoded, part), "tshark shows no %s", part)
	}
	check.That(t, !strings.Contains(decoded, "Malformed"), "got %s", decoded)
}

func TestSilentTargetsAreNamed(t *testing.T) {
	l := start(t, "-t 20 -s 10")
	got := l.list("-c")
	check.Equal(t, strings.Count(got.stdout, "\n"), 10)
	for lid := mad.LID(13); lid <= 22; lid++ {
		part := fmt.Sprintf("port %v: no answer from LID %d", simport.GID(lid), lid)
		check.That(t, strings.Contains(got.stderr, part), "%q is missing from:\n%s", part, got.stderr)
	}
}

func TestSmokeWatch(t *testing.T) {
	l := start(t, "-n 10 -t 5")
	// With no rescan, only traps can report a change.
	cmd := l.command(program, "list", "--watch", "--json", "--via", "sim:2", "--set", "discovery.rescan=24h")
	stdout, err := cmd.StdoutPipe()
	check.NoError(t, err)
	check.NoError(t, cmd.Start())
	events := json.NewDecoder(stdout)
	next := func() string {
		t.Helper()
		var e struct {
			Event   string
			Service struct{ LID int }
		}
		check.NoError(t, events.Decode(&e))
		return fmt.Sprint(e.Event, " ", e.Service.LID)
	}
	for range 5 {
		check.That(t, strings.HasPrefix(next(), "added"), "the first events must add")
	}
	l.control(`Unlink "h7"`)
	check.Equal(t, next(), "removed 7")
	l.control(`ReLink "h7"`)
	check.Equal(t, next(), "added 7")

	// A target that starts late causes trap 144.
	late := l.command(filepath.Dir(l.env["SIM_PRELOAD"][:strings.IndexByte(l.env["SIM_PRELOAD"], ':')])+"/targets",
		"-first", "9")
	check.NoError(t, late.Start())
	defer func() {
		_ = late.Process.Kill()
		_ = late.Wait()
	}()
	check.Equal(t, next(), "added 9")

	check.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
	check.That(t, !events.More(), "there were further events")
	check.NoError(t, cmd.Wait())
}
