//go:build lab

package verbs

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

const (
	module  = "github.com/srpinit/srpinit"
	program = "srpinit-verbs"
	// daemonPID is that of root's daemon, for a shell.
	daemonPID = "$(cat /run/srpinit/daemon.lock)"
)

var (
	run      = labtest.Run
	wantText = labtest.WantText
	await    = labtest.Await
)

// build is one of the two ways to compile srpinit.
type build struct{ cgo, tags string }

var (
	static    = build{"CGO_ENABLED=0", ""}
	withVerbs = build{"CGO_ENABLED=1", "verbs"}
)

// install compiles a program with `go build` or `go test`, and puts it in the client's path. That is in the client's
// memory, as each start from the shared directory takes seconds. Tags in args replace those of the build.
func install(name string, b build, command string, args ...string) error {
	built := filepath.Join(labtest.Dir(), name)
	words := append([]string{b.cgo, "go", command, "-tags", b.tags, "-o", built}, args...)
	if _, err := labtest.Output("env", words...); err != nil {
		return err
	}
	_, err := labtest.Output("srplab", "on", "client", "install -D", built, "/tmp/bin/"+name)
	return err
}

// prologue starts each script in a guest.
const prologue = "set -eo pipefail; export PATH=/tmp/bin:$PATH; cd /tmp\n"

// exits runs a script in a guest, and checks its exit code and output.
func exits(t testing.TB, want int, guest, script string, parts ...string) string {
	t.Helper()
	out, code := labtest.Try(t, "srplab", "on", guest, prologue+script)
	check.That(t, code == want, "%s# %s\nexit %d, want %d\n%s", guest, script, code, want, out)
	wantText(t, out, parts...)
	return out
}

// on runs a script in a guest, stopping at its first failure.
func on(t testing.TB, guest, script string) string {
	t.Helper()
	return exits(t, 0, guest, script)
}

// user is the words that run a command as someone in the client.
type user string

const (
	root user = ""
	// nobody has no privilege, and so no umad. It may lock 256 MiB.
	nobody = "prlimit --memlock=268435456 " + dropRoot
	// dropRoot keeps the caller's limits.
	dropRoot user = "setpriv --reuid=65534 --regid=65534 --clear-groups env XDG_RUNTIME_DIR=" + userDir + " "
	// userDir belongs to nobody.
	userDir = "/tmp/user"
)

// srpinit runs srpinit-verbs, and checks its exit code and output.
func (u user) srpinit(t testing.TB, want int, args string, parts ...string) string {
	t.Helper()
	return exits(t, want, "client", string(u)+program+" "+args, parts...)
}

// decode runs a command of srpinit-verbs that must succeed, and reads its JSON.
func (u user) decode(t testing.TB, args string, result any) {
	t.Helper()
	out := u.srpinit(t, 0, args+" --json 2>/tmp/stderr || { cat /tmp/stderr; false; }")
	check.NoError(t, json.Unmarshal([]byte(out), result))
}

type session struct {
	Frontend, Path, State string
	Reconnects            int
	LUNs                  []struct{ Device, URI string }
}

// login returns the one session that the arguments must make.
func (u user) login(t testing.TB, args string) session {
	t.Helper()
	var result struct{ Sessions []session }
	u.decode(t, "login --require-all "+args, &result)
	check.That(t, len(result.Sessions) == 1, "got the sessions %+v", result.Sessions)
	return result.Sessions[0]
}

// health is that of a user's only target.
type health struct {
	Running int `json:"running_paths"`
	Paths   []struct{ Reconnects int }
}

func (h health) reconnects() (sum int) {
	for _, path := range h.Paths {
		sum += path.Reconnects
	}
	return sum
}

func (u user) health(t testing.TB) health {
	t.Helper()
	var result struct {
		Health struct{ Targets []health }
	}
	u.decode(t, "status", &result)
	check.That(t, len(result.Health.Targets) == 1, "got the targets %+v", result.Health.Targets)
	return result.Health.Targets[0]
}

// awaitPaths waits until exactly so many paths work.
func (u user) awaitPaths(t testing.TB, running int) {
	t.Helper()
	await(t, fmt.Sprint(running, " running paths"), func() bool { return u.health(t).Running == running })
}

// begin makes a test leave the client as it found it, and fail if a guest's kernel reports a bug.
func begin(t testing.TB) {
	t.Helper()
	on(t, "client", "install -d -o 65534 "+userDir+"; dmesg -C")
	t.Cleanup(func() {
		wantSoundKernels(t)
		if t.Failed() {
			t.Log(on(t, "client", showClient))
			t.Log(on(t, "target", "dmesg | tail -n 6"))
		}
		on(t, "client", cleanClient)
	})
}

const (
	showClient = `set +e; tail -n 40 /run/srpinit/daemon.log ` + userDir + `/srpinit/daemon.log fio.out 2>/dev/null
		timeout 20 ` + program + ` status; timeout 20 ` + string(nobody) + program + ` status
		rdma link; rdma resource show qp | grep -v UD; dmesg | tail -n 8`
	awaitNoProcess = "while grep -qs srpinit /proc/[0-9]*/comm; do sleep 0.1; done"
	cleanClient    = `umount /mnt/* 2>/dev/null || true
		[ ! -e /run/srpinit ] || ` + program + ` logout --all --force
		[ ! -e ` + userDir + `/srpinit ] || ` + string(nobody) + program + ` logout --all --force
		for port in /sys/class/srp_remote_ports/port-*; do [ ! -e $port ] || echo 1 >$port/delete; done
		while compgen -G '/sys/class/scsi_host/host*' >/dev/null; do sleep 0.1; done
		` + awaitNoProcess + `
		rm -rf /run/srpinit ` + userDir + ` fio.*`
)

func wantSoundKernels(t testing.TB) {
	t.Helper()
	for _, guest := range []string{"client", "target"} {
		console, err := os.ReadFile(filepath.Join(labtest.Dir(), guest+".console"))
		check.NoError(t, err)
		for _, sign := range []string{"Oops", "BUG", "general protection"} {
			check.That(t, !strings.Contains(string(console), sign), "the %s's kernel has failed:\n%s", guest, console)
		}
	}
}
