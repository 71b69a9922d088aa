package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

const (
	// unitName is the systemd unit that runs the daemon of unitDir.
	unitName = "srpinit.service"
	unitDir  = "/run/srpinit"
	// exitInUse is the exit code of a daemon that has found another.
	exitInUse = int(errcode.InUse)
	// startPoll is our choice: how often Await looks for the daemon.
	startPoll = 5 * time.Millisecond
	// slowestStartPoll is our choice too. A daemon that is slow to start may need the processor that a look takes.
	slowestStartPoll = 40 * time.Millisecond
	// changeTime is our choice. A daemon that stops waits up to 5 s for its writes.
	changeTime = 10 * time.Second
)

// starting lets one goroutine at a time start a daemon, as all the targets of a config file need the same one.
var starting struct {
	sync.Mutex
	// locks stay until the process ends. A resident process waits for that before it takes the sessions over.
	locks []io.Closer
}

// Await returns when a daemon listens. Unless the client is Supervised, it starts one if nothing else will.
func (c Client) Await(ctx context.Context) error {
	if c.Dir == "" {
		err := errors.New("the daemon has no directory for its files, as XDG_RUNTIME_DIR is not set")
		return errcode.Wrap(errcode.BadInput, err, "Add --foreground, or choose a directory with --set run_dir=DIR.")
	}
	if c.Supervised {
		return c.awaitSocket(ctx, nil)
	}
	starting.Lock()
	defer starting.Unlock()
	if !c.ForRoot && !c.listens(ctx) {
		c.awaitStarting(ctx)
	}
	if err := c.awaitResident(ctx); err != nil {
		return err
	}
	if c.listens(ctx) || c.Dir.RootSupervisor() != "" {
		return c.awaitSocket(ctx, nil)
	}
	if err := c.startUnit(ctx); err == nil {
		return c.awaitSocket(ctx, nil)
	}
	child, err := c.spawn()
	if err != nil {
		return c.Dir.ExplainFull(fmt.Errorf("start the daemon: %w", err))
	}
	defer child.Release() //nolint:errcheck // it only closes a descriptor
	return c.awaitSocket(ctx, child)
}

// call is callOnce, but waits out a change of daemons. So no command takes the moment between two for a stopped one.
func (c Client) call(ctx context.Context, r api.Request) (api.Response, error) {
	answer, err := c.callOnce(ctx, r)
	if !errors.Is(err, errNotRunning) || c.Supervised || c.Dir == "" {
		return answer, err
	}
	limited, cancel := context.WithTimeout(ctx, changeTime)
	defer cancel()
	for errors.Is(err, errNotRunning) && c.Dir.Resident() != "" && limited.Err() == nil {
		ctxtime.Sleep(limited, startPoll)
		answer, err = c.callOnce(ctx, r)
	}
	return answer, err
}

// awaitResident returns when a daemon listens, or no resident process is about to start one.
func (c Client) awaitResident(ctx context.Context) error {
	for {
		pid := c.Dir.Resident()
		if pid == "" || c.listens(ctx) {
			return nil
		}
		ctxtime.Sleep(ctx, startPoll)
		if ctx.Err() != nil {
			err := fmt.Errorf("process %s is to start the daemon, and has not: %w", pid, context.Cause(ctx))
			return errcode.Wrap(errcode.TimedOut, err, "See the log of that `srpinit daemon`.")
		}
	}
}

func (c Client) listens(ctx context.Context) bool {
	conn, err := c.dial(ctx)
	if err != nil {
		return false
	}
	_ = conn.Close() // nothing was sent
	return true
}

// startUnit asks systemd to start the daemon.
func (c Client) startUnit(ctx context.Context) error {
	if c.Dir != unitDir || !sysfs.At("/run/systemd/system").Has("") {
		return errors.ErrUnsupported
	}
	return exec.CommandContext(ctx, "systemctl", "start", unitName).Run()
}

// awaitSocket returns when a daemon listens. It fails early if child, which may be nil, cannot start.
func (c Client) awaitSocket(ctx context.Context, child *os.Process) error {
	beaten, began := false, time.Now()
	for !c.listens(ctx) {
		status, exited := reap(child)
		if exited {
			if status.ExitStatus() != exitInUse {
				return c.explainExit(status)
			}
			child, beaten = nil, true
		}
		if beaten && !c.Dir.Taken() { // another daemon had the lock, and has exited since
			return nil // the caller tries again
		}
		select {
		case <-time.After(min(startPoll+time.Since(began)/8, slowestStartPoll)):
		case <-ctx.Done():
			err := fmt.Errorf("start the daemon: %w", context.Cause(ctx))
			return errcode.Wrap(errcode.TimedOut, err, "See "+c.Dir.Log()+".")
		}
	}
	return nil
}

// reap collects the status of a child that has exited. It does not wait, and accepts nil.
func reap(child *os.Process) (status unix.WaitStatus, exited bool) {
	if child == nil {
		return 0, false
	}
	pid, _ := unix.Wait4(child.Pid, &status, unix.WNOHANG, nil) // after an error, pid is -1
	return status, pid == child.Pid
}

// explainExit returns the error for a daemon that has exited before it listened.
func (c Client) explainExit(status unix.WaitStatus) error {
	if c.Dir.IsFull() { // so its log cannot say why
		return c.Dir.ExplainFull(fmt.Errorf("the daemon did not start: %s: %w", c.Dir, unix.ENOSPC))
	}
	const tailLen = 1000
	file := c.Dir.Log()
	log, _ := os.ReadFile(file) // one that cannot be read counts as empty
	switch {
	case len(log) > 0:
		return fmt.Errorf("the daemon did not start. The end of %s:\n%s", file, log[max(0, len(log)-tailLen):])
	case status.Signaled():
		return fmt.Errorf("the daemon did not start: %v, and %s is empty", status.Signal(), file)
	}
	return fmt.Errorf("the daemon did not start: exit code %d, and %s is empty", status.ExitStatus(), file)
}

// spawn starts a daemon that inherits no terminal, directory, descriptor or tunable from the caller.
func (c Client) spawn() (*os.Process, error) {
	if c.ForRoot && verbs.Built {
		err := errors.New("a root's daemon has no /lib, which this build needs")
		return nil, errcode.Wrap(errcode.BadInput, err, "Put the static srpinit in the initramfs, not srpinit-verbs.")
	}
	if err := os.MkdirAll(string(c.Dir), 0o755); err != nil {
		return nil, err
	}
	log, err := os.OpenFile(c.Dir.Log(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	lock, err := c.Dir.LockStarter()
	if err == nil { // otherwise an earlier start has it
		starting.locks = append(starting.locks, lock)
	}
	closeExtraOnExec()
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := &exec.Cmd{
		Path:        program,
		Args:        []string{"srpinit", "daemon", "--on-demand", "--set", "run_dir=" + string(c.Dir)},
		Env:         slices.DeleteFunc(os.Environ(), isForCallerOnly),
		Dir:         "/",
		Stderr:      log,
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	if c.ForRoot {
		cmd.Path = "/proc/self/exe"
		cmd.Args[0] = "@srpinit" // at shutdown, systemd spares a process whose name starts with @
		cmd.Args[2] = "--for-root"
		err = startIsolated(cmd, c.Dir.IsolatedRoot())
	} else {
		err = cmd.Start()
	}
	return cmd.Process, err
}

// closeExtraOnExec keeps children from inheriting a shell's extra descriptors. Only newer kernels have a call for that.
func closeExtraOnExec() {
	for _, name := range sysfs.At("/proc/self/fd").List("", "*") {
		if fd, _ := strconv.Atoi(name); fd > unix.Stderr {
			unix.CloseOnExec(fd)
		}
	}
}

// isForCallerOnly reports whether a daemon must not inherit an environment variable.
func isForCallerOnly(variable string) bool {
	return strings.HasPrefix(variable, "SRPINIT_") || strings.HasPrefix(variable, "NOTIFY_SOCKET=")
}
