package main

import (
	"io"
	"net"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestSystemdDoesNotRestartForABrokenFile(t *testing.T) {
	code := run(t.Context(), []string{"daemon", "--config", t.TempDir(), "--set", "run_dir=" + t.TempDir()}, io.Discard,
		io.Discard)
	unit, err := os.ReadFile("../../packaging/srpinit.service")
	check.NoError(t, err)
	check.That(t, strings.Contains(string(unit), "\nRestartPreventExitStatus="+strconv.Itoa(code)+"\n"),
		"the unit restarts after exit %d", code)
}

// expand FROM TO copies a file with the script's variables filled in.
func expand(ts *testscript.TestScript, _ bool, args []string) {
	ts.Check(os.WriteFile(ts.MkAbs(args[1]), []byte(os.Expand(ts.ReadFile(args[0]), ts.Getenv)), 0o600))
}

// hangup sends SIGHUP to the script's daemon.
func hangup(ts *testscript.TestScript, _ bool, _ []string) {
	pid, err := strconv.Atoi(strings.TrimSpace(ts.ReadFile("run/srpinit/keeper.lock")))
	ts.Check(err)
	ts.Check(unix.Kill(pid, unix.SIGHUP))
}

// systemd FILE copies what is sent to the socket notify into a file.
func systemd(ts *testscript.TestScript, _ bool, args []string) {
	conn, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: ts.MkAbs("notify")})
	ts.Check(err)
	f, err := os.Create(ts.MkAbs(args[0]))
	ts.Check(err)
	var copying sync.WaitGroup
	copying.Go(func() { _, _ = io.Copy(f, conn) })
	ts.Defer(func() {
		conn.Close()
		copying.Wait()
		f.Close()
	})
}

// scrape PATTERN waits until the metrics, whose address is in the file log, have a match.
func scrape(ts *testscript.TestScript, _ bool, args []string) {
	address := regexp.MustCompile(`serving metrics address=(\S+)`).FindStringSubmatch(ts.ReadFile("log"))[1]
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(20 * time.Millisecond) {
		response, err := http.Get("http://" + address + "/metrics")
		ts.Check(err)
		text, err := io.ReadAll(response.Body)
		ts.Check(err)
		ts.Check(response.Body.Close())
		if regexp.MustCompile(args[0]).Match(text) {
			return
		} else if time.Now().After(deadline) {
			ts.Fatalf("no match in:\n%s", text)
		}
	}
}
