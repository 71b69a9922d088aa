package srpinit_test

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime/metrics"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/srpinit/srpinit"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/readme"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

// serveCounting is serve with a count of the logins that reach the port.
func (a *array) serveCounting() (*port, *atomic.Int32) {
	logins := new(atomic.Int32)
	count := func(*srp.LoginReq) *connection.RejectError {
		logins.Add(1)
		return nil
	}
	return a.serveAt(freeAddr(a.t), target.Config{Screen: count}), logins
}

func TestREADMEProgram(t *testing.T) {
	a := newArray(t)
	p := a.serve()
	out, err := exec.CommandContext(t.Context(), readme.Build(t, "."), p.name).CombinedOutput()
	check.Equal(t, string(out), fmt.Sprintf("%s %d\n%s %[2]d\n", a.disks[0].WWID(), diskSize, a.disks[1].WWID()))
	check.NoError(t, err)
}

func TestCommandLineAndLibraryDoNotEvictEachOther(t *testing.T) {
	dir := t.TempDir()
	program := filepath.Join(dir, "srpinit")
	out, err := exec.CommandContext(t.Context(), "go", "build", "-o", program, "./cmd/srpinit").CombinedOutput()
	check.That(t, err == nil, "build srpinit: %v\n%s", err, out)
	a := newArray(t)
	p, logins := a.serveCounting()
	loginCommand := func() *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), program, "login", p.name, "--socket", "disk.sock", "--foreground")
		cmd.Dir = dir
		cmd.Env = []string{"SRPINIT_CONFIG=" + filepath.Join(dir, "empty.yaml")}
		return cmd
	}
	check.NoError(t, os.WriteFile(filepath.Join(dir, "empty.yaml"), nil, 0o600))

	client := open(t, srpinit.Config{}, p.name)
	out, err = loginCommand().CombinedOutput()
	check.That(t, check.ErrorAs[*exec.ExitError](t, err).ExitCode() == 6, "login: %v\n%s", err, out)
	a.wantWrite(t, disksOf(t, client)[0])
	check.Equal(t, logins.Load(), 1)
	check.NoError(t, client.Close())

	serving := loginCommand()
	check.That(t, strings.HasPrefix(firstLine(t, serving), "Logged in"), "the login has failed")
	_, err = srpinit.Open(t.Context(), []string{p.name}, srpinit.Config{})
	wantError(t, err, srpinit.ErrInUse, false)
	check.Equal(t, logins.Load(), 2)
	check.NoError(t, serving.Process.Signal(syscall.SIGTERM))
	check.NoError(t, serving.Wait())
}

// firstLine starts cmd, and waits for a line of its output.
func firstLine(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	stdout, err := cmd.StdoutPipe()
	check.NoError(t, err)
	check.NoError(t, cmd.Start())
	line, err := bufio.NewReader(stdout).ReadString('\n')
	check.NoError(t, err)
	return line
}

// holdVariable makes the test binary run holdOpen on the TARGET in it.
const holdVariable = "TEST_HOLD_OPEN"

// holdOpen uses a disk, prints whether the process is as it was, and stays logged in until its input ends.
func holdOpen(name string) {
	before := processSettings()
	client, err := srpinit.Open(context.Background(), []string{name}, srpinit.Config{})
	if err != nil {
		log.Fatal(err)
	}
	disks, err := client.Disks(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	if _, err := disks[0].WriteAt(make([]byte, diskSize), 0); err != nil {
		log.Fatal(err)
	}
	if after := processSettings(); after != before {
		fmt.Printf("changed from %q to %q\n", before, after)
	} else {
		fmt.Println("unchanged")
	}
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(0)
}

// processSettings describes the runtime's settings, locked memory, ignored signals, limits and child processes.
func processSettings() (text string) {
	samples := []metrics.Sample{
		{Name: "/sched/gomaxprocs:threads"}, {Name: "/gc/gogc:percent"}, {Name: "/gc/gomemlimit:bytes"},
	}
	metrics.Read(samples)
	for _, s := range samples {
		text += fmt.Sprintln(s.Name, s.Value.Uint64())
	}
	var scope check.Scope
	status, err := os.ReadFile("/proc/self/status")
	check.NoError(&scope, err)
	limits, err := os.ReadFile("/proc/self/limits")
	check.NoError(&scope, err)
	lines := regexp.MustCompile(`(?m)^(VmLck|SigIgn|SigCgt):.*`).FindAllString(string(status), -1)
	_, noChild := syscall.Wait4(-1, nil, syscall.WNOHANG, nil)
	return fmt.Sprintln(text, lines, string(limits), noChild)
}

func TestProcessIsLeftAsItWas(t *testing.T) {
	p := newArray(t).serve()
	executable, err := os.Executable()
	check.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), executable)
	cmd.Env = append(os.Environ(), holdVariable+"="+p.name)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	input, err := cmd.StdinPipe()
	check.NoError(t, err)
	defer input.Close()
	check.Equal(t, firstLine(t, cmd), "unchanged\n")

	check.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
	check.ErrorHas(t, cmd.Wait(), "signal: terminated") // no handler has taken it
	check.Equal(t, stderr.String(), "")
}

// The daemon executes the program again and locks memory, and the ublk frontend raises GOMAXPROCS.
func TestLibraryLinksNoDaemonOrFrontend(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", ".").Output()
	check.NoError(t, err)
	found := regexp.MustCompile(`srpinit/internal/(daemon|frontend|boot)\S*`).FindAllString(string(out), -1)
	check.DeepEqual(t, found, nil)
}
