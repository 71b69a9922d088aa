//go:build lab

package ib

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/localport/simport"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/mad"
)

// patience bounds every step, so that a dead lab fails a test instead of hanging it.
const patience = 3 * time.Minute

var program string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "iblab-test-")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	program = filepath.Join(dir, "srpinit")
	build := exec.CommandContext(context.Background(), "sh", "-ec",
		`./iblab setup; CGO_ENABLED=0 go build -o "$0" ../../../cmd/srpinit`, program)
	if out, err := build.CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v\n%s", err, out))
	}
	m.Run()
}

// lab is a running iblab.
type lab struct {
	t   testing.TB
	env map[string]string
}

// start boots a lab, and moves the calling goroutine into its network namespace for good.
// Only that goroutine's sockets and commands reach the lab.
func start(t testing.TB, args string, env ...string) *lab {
	t.Helper()
	cmd := exec.CommandContext(context.Background(), "./iblab",
		append(strings.Fields(args), "sh", "-c", "env; echo PID=$$; exec cat")...)
	var stderr bytes.Buffer
	cmd.Env = append(os.Environ(), env...)
	cmd.Stderr = &stderr
	stdin, err := cmd.StdinPipe()
	check.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	check.NoError(t, err)
	check.NoError(t, cmd.Start())
	stop := sync.OnceValue(func() error { return errors.Join(stdin.Close(), cmd.Wait()) })
	t.Cleanup(func() { check.NoError(t, stop()) })

	l := &lab{t, make(map[string]string)}
	for lines := bufio.NewScanner(stdout); l.env["PID"] == ""; {
		if !lines.Scan() {
			t.Fatalf("iblab: %v\n%s", stop(), &stderr)
		}
		name, value, _ := strings.Cut(lines.Text(), "=")
		l.env[name] = value
	}
	namespace, err := os.Open("/proc/" + l.env["PID"] + "/ns/net")
	check.NoError(t, err)
	defer namespace.Close()
	runtime.LockOSThread()
	check.NoError(t, unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET))
	return l
}

func (l *lab) subnet() string { return l.env[simport.SubnetVariable] }

// command makes a command of words, of which the first may set variables.
func (l *lab) command(words ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	l.t.Cleanup(cancel)
	n := slices.IndexFunc(words, func(w string) bool { return !strings.Contains(w, "=") })
	cmd := exec.CommandContext(ctx, words[n], words[n+1:]...)
	for _, name := range []string{simport.SubnetVariable, "SIM_DIR", "SIM_HOST"} {
		cmd.Env = append(cmd.Env, name+"="+l.env[name])
	}
	cmd.Env = append(cmd.Env, words[:n]...)
	cmd.Dir = l.env["SIM_DIR"]
	return cmd
}

type outcome struct {
	stdout, stderr string
	elapsed        time.Duration
	residentKiB    int64
}

func (l *lab) run(words ...string) outcome {
	l.t.Helper()
	var stdout, stderr strings.Builder
	cmd := l.command(words...)
	began := time.Now()
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	elapsed := time.Since(began)
	check.That(l.t, err == nil, "%q: %v\n%s", words, err, &stderr)
	usage, _ := cmd.ProcessState.SysUsage().(*syscall.Rusage)
	return outcome{stdout.String(), stderr.String(), elapsed, usage.Maxrss}
}

// tool runs one of srptools on the simulated adapter.
func (l *lab) tool(name string, args ...string) outcome {
	l.t.Helper()
	return l.run(append([]string{"LD_PRELOAD=" + l.env["SIM_PRELOAD"], "/usr/sbin/" + name}, args...)...)
}

func (l *lab) list(args ...string) outcome {
	l.t.Helper()
	return l.run(append([]string{program, "list", "--via", "sim:2"}, args...)...)
}

func (l *lab) control(line string) {
	l.t.Helper()
	check.NoError(l.t, os.WriteFile(filepath.Join(l.env["SIM_DIR"], "console"), []byte(line+"\n"), 0o600))
}

// relay makes a second subnet for the port at LID 2, whose datagrams pass through keep on their way
// to and from LIDs up to last. It returns the variable that selects that subnet, and a function that ends it.
func (l *lab) relay(last mad.LID, keep func(sent bool, datagram []byte) bool) (variable string, stop func()) {
	l.t.Helper()
	name := l.subnet() + "-relayed"
	var running sync.WaitGroup
	ports := make(map[mad.LID]*simport.Port)
	for lid := mad.LID(1); lid <= last; lid++ {
		subnet := name
		if lid == 2 {
			subnet = l.subnet()
		}
		port, err := simport.Open(subnet, lid)
		check.NoError(l.t, err)
		ports[lid] = port
	}
	for lid, port := range ports {
		running.Go(func() {
			for b := make([]byte, 256); ; {
				_, from, err := port.Recv(b)
				switch {
				case err != nil:
					return
				case !keep(lid != 2, b):
				case lid == 2:
					_ = ports[from.LID].Send(mad.Addr{LID: 2}, b, 0)
				default:
					_ = ports[2].Send(mad.Addr{LID: lid}, b, 0)
				}
			}
		})
	}
	stop = sync.OnceFunc(func() {
		for _, port := range ports {
			_ = port.Close()
		}
		running.Wait()
	})
	l.t.Cleanup(stop)
	return simport.SubnetVariable + "=" + name, stop
}
