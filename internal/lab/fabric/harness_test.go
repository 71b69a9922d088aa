//go:build lab

package fabric

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// The lab's names.
const (
	targetGUID = "505400fffe000002"
	// The target's two ports.
	lowGID  = "fe80000000000000505400fffe000002"
	highGID = "fe80000000000000505400fffe000102"
	// onePath is the arguments of a login on one of the four paths.
	onePath = "--via softib0 " + lowLine
	lowLine = "id_ext=" + targetGUID + ",ioc_guid=" + targetGUID + ",service_id=" + targetGUID + ",dgid=" + lowGID

	lun0WWID = "naa.60014055b1ab00000000000000000000"
	lun1WWID = "naa.60014055b1ab00100000000000000000"

	// program is a copy of srpinit in the client's memory. From the shared directory, each start takes seconds.
	program = "/tmp/srpinit"
	// portGroups is the target's two ports in configfs, for a shell.
	portGroups = "/sys/kernel/config/target/srpt/5054:00ff:fe00:0?02/tpgt_1"
)

// The cables, by their ports at the switch. OpenSM runs behind targetLow.
const (
	targetLow  = "2"
	targetHigh = "12"
	clientLow  = "3"
	clientHigh = "13"
)

var (
	try      = labtest.Try
	run      = labtest.Run
	on       = labtest.On
	wantText = labtest.WantText
	await    = labtest.Await
)

// TestMain boots the lab, and runs the tests in it. They share it, so none is parallel.
func TestMain(m *testing.M) {
	if err := setUp(); err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
	m.Run()
}

// setUp enters the lab, and gives the client srpinit.
func setUp() error {
	built, err := labtest.Enter("../srplab", "--ib", checkKernelMemory)
	if err == nil {
		_, err = labtest.Output("srplab", "on", "client", "cp", built, program)
	}
	return err
}

// checkKernelMemory has the guests show a use of freed memory. That would slow a benchmark.
func checkKernelMemory() error {
	if flag.Lookup("test.bench").Value.String() != "" {
		return nil
	}
	return os.Setenv("SRPLAB_CMDLINE", "slub_debug=FZP,kmalloc-*")
}

// begin makes a test leave the client as it found it, and fail if a guest's kernel reports a bug.
func begin(t testing.TB) {
	t.Helper()
	t.Cleanup(func() {
		for _, guest := range []string{"client", "target"} {
			console, err := os.ReadFile(filepath.Join(labtest.Dir(), guest+".console"))
			check.NoError(t, err)
			for _, sign := range []string{"Oops", "BUG", "general protection"} {
				check.That(t, !strings.Contains(string(console), sign), "the %s's kernel has failed:\n%s", guest, console)
			}
		}
		on(t, "client", "umount -R /mnt/* 2>/dev/null || true\n"+removeSessions)
	})
}

const removeSessions = `for port in /sys/class/srp_remote_ports/port-*; do [ ! -e $port ] || echo 1 >$port/delete; done
	while compgen -G '/sys/class/scsi_host/host*' >/dev/null; do sleep 0.1; done
	rm -rf /run/srpinit`

// srpinit runs the program in the client, through a shell, and checks its exit code and output.
func srpinit(t testing.TB, want int, args string, parts ...string) string {
	t.Helper()
	out, code := try(t, "srplab", "on", "client", program+" "+args)
	check.That(t, code == want, "srpinit %s: exit %d, want %d\n%s", args, code, want, out)
	wantText(t, out, parts...)
	return out
}

// session is one of the client's, as JSON has it. Its disks are in the order of their LUNs.
type session struct {
	Path, Port, State, Address, Reason string
	InitiatorID                        string `json:"initiator_id"`
	Channels                           int
	Ours, Reused                       bool
	LUNs                               []struct {
		LUN          uint64
		Device, WWID string
		ReadOnly     bool `json:"read_only"`
	}
}

// sessions runs a command that must succeed, and returns the sessions that it prints.
func sessions(t testing.TB, args string) []session {
	t.Helper()
	var result struct {
		Sessions []session
		Failures []json.RawMessage
	}
	out := srpinit(t, 0, args+" --json 2>/tmp/stderr")
	check.NoError(t, json.Unmarshal([]byte(out), &result))
	check.That(t, len(result.Failures) == 0, "srpinit %s names failures:\n%s", args, out)
	return result.Sessions
}

// configure writes the client's config file, and returns the flag that names it.
func configure(t testing.TB, text string) string {
	t.Helper()
	on(t, "client", "cat >/tmp/config.yaml <<'END'\n"+text+"\nEND")
	return " --config /tmp/config.yaml"
}

// pull takes cables out. They go back in when the test ends, if plug has not been called by then.
func pull(t testing.TB, cables ...string) (plug func()) {
	t.Helper()
	out := true
	plug = func() {
		if !out {
			return
		}
		out = false
		for _, cable := range cables {
			run(t, "srplab", "cable", "in", cable)
		}
		awaitFabric(t)
	}
	t.Cleanup(plug)
	for _, cable := range cables {
		run(t, "srplab", "cable", "out", cable)
	}
	return plug
}

// awaitFabric waits until OpenSM has made all four ports active.
func awaitFabric(t testing.TB) {
	t.Helper()
	for _, guest := range []string{"target", "client"} {
		on(t, guest, `for state in /sys/class/infiniband/*/ports/1/state; do
			until grep -q ACTIVE $state; do sleep 0.1; done; done`)
	}
}
