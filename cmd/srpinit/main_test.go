package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakefabric"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

// A script's machine is the tree in its directory.
func TestMain(m *testing.M) {
	kernel := &fakesys.Kernel{Tree: fakesys.Tree(cmp.Or(os.Getenv("WORK"), "/nonexistent"))}
	env.Driver = kernel.Driver()
	testscript.Main(m, map[string]func(){"srpinit": main})
}

func TestDemoLeavesNothingBehind(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	var stdout, stderr bytes.Buffer
	check.Equal(t, run(t.Context(), []string{"demo", "--json"}, &stdout, &stderr), 0)
	var result demoResult
	check.NoError(t, json.Unmarshal(stdout.Bytes(), &result))
	files, err := os.ReadDir(dir)
	check.NoError(t, err)
	check.That(t, result.BytesVerified == 16<<20 && stderr.Len() == 0 && len(files) == 0, "got %+v, %q, %v", result,
		&stderr, files)
}

// Each script has two loopback addresses of its own, $A and $B. Its arrays need GUIDs of their own too:
// the scripts run in parallel as one initiator, which may log in to a target port only once.
func TestScripts(t *testing.T) {
	var guids sync.Map
	testscript.Run(t, testscript.Params{
		Dir: "testdata", RequireExplicitExec: true,
		Condition: func(name string) (bool, error) {
			if name != "verbs" {
				return false, fmt.Errorf("unknown condition %q", name)
			}
			return verbs.Built, nil
		},
		Setup: func(env *testscript.Env) error {
			for _, name := range []string{"A", "B"} {
				addr, err := roce.Source(netip.MustParseAddr("127.0.0.1"))
				if err != nil {
					return err
				}
				env.Setenv(name, addr.String())
			}
			env.Defer(func() { stopDaemon(env.WorkDir) })
			env.Setenv("GORACE", "atexit_sleep_ms=0")
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"exits": exits, "await": await, "random": random, "occupy": occupy, "port": port,
			"eventually": eventually, "signal": signalHolder,
			"expand": expand, "hangup": hangup, "systemd": systemd, "scrape": scrape,
			"array": func(ts *testscript.TestScript, _ bool, args []string) {
				if script, _ := guids.LoadOrStore(strings.TrimLeft(args[1], "0"), ts.Name()); script != ts.Name() {
					ts.Fatalf("the script %v has an array with this GUID", script)
				}
				array(t, ts, args)
			},
		},
	})
}

// stopDaemon ends the daemons that a failed script has left, if each is still the one in its directory.
func stopDaemon(work string) {
	for _, dir := range []string{"run/srpinit", "rival"} {
		pid := fakesys.Tree(work).Get(dir + "/daemon.lock")
		if n, err := strconv.Atoi(pid); err == nil &&
			strings.Contains(fakesys.Tree("/proc").Get(pid+"/environ"), "WORK="+work) {
			_ = unix.Kill(n, unix.SIGTERM)
		}
	}
}

// exits CODE ARGS... runs srpinit and checks its exit code.
func exits(ts *testscript.TestScript, _ bool, args []string) {
	code, err := 0, ts.Exec("srpinit", args[1:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		code = exit.ExitCode()
	} else {
		ts.Check(err)
	}
	if strconv.Itoa(code) != args[0] {
		ts.Fatalf("exit code %d, want %s", code, args[0])
	}
}

// await PATTERN FILE waits until a background command has written a match.
func await(ts *testscript.TestScript, _ bool, args []string) {
	pattern := regexp.MustCompile(args[0])
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(5 * time.Millisecond) {
		text, _ := os.ReadFile(ts.MkAbs(args[1]))
		if pattern.Match(text) {
			return
		}
		if time.Now().After(deadline) {
			ts.Fatalf("no match in:\n%s", text)
		}
	}
}

// eventually PATTERN ARGS... runs srpinit until its output matches.
func eventually(ts *testscript.TestScript, _ bool, args []string) {
	pattern := regexp.MustCompile(args[0])
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(20 * time.Millisecond) {
		_ = ts.Exec("srpinit", args[1:]...)
		if pattern.MatchString(ts.ReadFile("stdout")) {
			return
		}
		if time.Now().After(deadline) {
			ts.Fatalf("no match")
		}
	}
}

// signal KILL|TERM|NONE signals the script's service, and waits until that process has ended.
func signalHolder(ts *testscript.TestScript, _ bool, args []string) {
	pid, err := strconv.Atoi(strings.TrimSpace(ts.ReadFile("run/srpinit/daemon.lock")))
	ts.Check(err)
	fd, err := unix.PidfdOpen(pid, 0)
	if errors.Is(err, unix.ESRCH) && args[0] == "NONE" {
		return
	}
	ts.Check(err)
	defer unix.Close(fd)
	ts.Check(unix.PidfdSendSignal(fd, unix.SignalNum("SIG"+args[0]), nil, 0))
	for n := 0; n != 1; {
		n, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 60_000)
		if n == 0 && err == nil {
			ts.Fatalf("process %d has not ended", pid)
		}
	}
}

// random FILE SIZE makes a file of random bytes.
func random(ts *testscript.TestScript, _ bool, args []string) {
	size, err := strconv.Atoi(args[1])
	ts.Check(err)
	ts.Check(os.WriteFile(ts.MkAbs(args[0]), testbed.Random(size), 0o600))
}

// port DEVICE NUMBER ITEM... adds an InfiniBand port, with the GUID 0002c9030000001N.
func port(ts *testscript.TestScript, _ bool, args []string) {
	number, err := strconv.Atoi(args[1])
	ts.Check(err)
	gid := fakefabric.Node{GUID: 0x0002c90300000010 + ib.GUID(number)}.GID()
	ts.Check(fakesys.Tree(ts.Getenv("WORK")).AddPort(ibsrp.Port{Device: args[0], Number: number}, 2, gid, args[2:]...))
}

// occupy ADDR holds the RoCE port of an address, and stays silent.
func occupy(ts *testscript.TestScript, _ bool, args []string) {
	conn, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.ParseIP(args[0]), Port: ib.RoCEPort})
	ts.Check(err)
	ts.Defer(func() { ts.Check(conn.Close()) })
}

// array ADDR GUID serves what `srpinit target` cannot. Its services have these id_exts: 1 and 2 work,
// with a LUN 0 each; 3 refuses; 4 has no LUN; 5 is on a controller of an unknown class.
func array(t *testing.T, ts *testscript.TestScript, args []string) {
	guid, err := strconv.ParseUint(args[1], 16, 64)
	ts.Check(err)
	endpoint, err := roce.Open(netip.MustParseAddr(args[0]), roce.Config{})
	ts.Check(err)
	disk, _ := testbed.Disk(t, 1<<20, target.DiskOptions{BlockSize: 512})
	other, _ := testbed.Disk(t, 1<<20, target.DiskOptions{BlockSize: 512})
	served := target.Serve(endpoint, target.Config{
		Controllers: []target.Controller{
			{
				Slot: 2, Profile: ib.IOControllerProfile{GUID: ib.GUID(guid), IDString: "evil\x1b]0;x\a\n\tname\xff"},
				Services: []target.Service{
					{ID: 0x11, IDExt: 1, Disks: []*target.Disk{disk, disk}},
					{ID: 0x12, IDExt: 2, Disks: []*target.Disk{other}},
					{ID: 0x13, IDExt: 3},
					{ID: 0x14, IDExt: 4},
					{ID: 0x15, Name: "VNIC"},
				},
			},
			{
				Slot: 3, Profile: ib.IOControllerProfile{GUID: ib.GUID(guid + 1), IOClass: 0x4000},
				Services: []target.Service{{ID: 0x16, IDExt: 5}},
			},
		},
		Screen: func(req *srp.LoginReq) *connection.RejectError {
			if req.Target[7] == 3 {
				return target.Refusal(req, srp.RejectChannelLimit)
			}
			return nil
		},
	})
	ts.Defer(func() { ts.Check(served.Close()) })
}
