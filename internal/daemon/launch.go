package daemon

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

const unitName = "srpinit.service"

var starting sync.Mutex

func (c Client) listens(ctx context.Context) bool {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", c.Dir.socket())
	return err == nil && conn.Close() == nil
}

// Await returns when a service listens, whoever has started it.
func (c Client) Await(ctx context.Context) error {
	if c.Dir == "" {
		return attach.Fail(attach.BadInput, errors.New("there is no place for a background service, as XDG_RUNTIME_DIR is not set"),
			"Add --foreground, or choose a directory with --set run_dir=DIR.")
	}
	if !c.Supervised { // a file's many targets need one service
		starting.Lock()
		defer starting.Unlock()
	}
	var child *os.Process
	if !c.Supervised && !c.listens(ctx) && holder(c.Dir.rootLock()) == "" && (c.Dir != "/run/srpinit" || !sysfs.At("/run/systemd/system").Has("") || exec.CommandContext(ctx, "systemctl", "start", unitName).Run() != nil) {
		var err error
		if child, err = c.spawn(); err != nil {
			return c.Dir.explainFull(fmt.Errorf("start the service: %w", err))
		}
		defer child.Release() //nolint:errcheck // it only closes a descriptor
	}
	for {
		if c.listens(ctx) {
			return nil
		}
		var status unix.WaitStatus
		if child != nil {
			if pid, _ := unix.Wait4(child.Pid, &status, unix.WNOHANG, nil); pid == child.Pid {
				if child = nil; status.ExitStatus() != int(attach.InUse) { // otherwise another has won the lock
					return c.Dir.errNotStarted(status)
				} else if !c.Dir.taken() {
					return nil // and has left already, so the caller tries again
				}
			}
		}
		select {
		case <-time.After(5 * time.Millisecond):
		case <-ctx.Done():
			return attach.Fail(attach.TimedOut, fmt.Errorf("start the service: %w", context.Cause(ctx)), "See "+c.Dir.log()+".")
		}
	}
}

// errNotStarted explains a service that has ended before it listened. In a full directory its log cannot.
func (d Dir) errNotStarted(status unix.WaitStatus) error {
	if d.full() {
		return d.explainFull(fmt.Errorf("the service did not start: %s: %w", d, unix.ENOSPC))
	}
	log, _ := os.ReadFile(d.log())
	switch {
	case len(log) > 0:
		return fmt.Errorf("the service did not start. The end of %s:\n%s", d.log(), log[max(0, len(log)-1000):])
	case status.Signaled():
		return fmt.Errorf("the service did not start: %v, and %s is empty", status.Signal(), d.log())
	}
	return fmt.Errorf("the service did not start: exit code %d, and %s is empty", status.ExitStatus(), d.log())
}

// spawn starts a service that has nothing of the caller's: no terminal, directory, descriptor or tunable.
func (c Client) spawn() (*os.Process, error) {
	if err := os.MkdirAll(string(c.Dir), 0o755); err != nil {
		return nil, err
	}
	log, err := os.OpenFile(c.Dir.log(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	_ = unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC) // before Linux 5.11, a shell's extra descriptors leak
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := &exec.Cmd{
		Path: program, Args: []string{"srpinit", "daemon", "--on-demand", "--set", "run_dir=" + string(c.Dir)}, Dir: "/", Stderr: log,
		Env:         slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "SRPINIT_") || strings.HasPrefix(v, "NOTIFY_SOCKET=") }),
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	if c.ForRoot { // systemd spares a process whose name starts so
		cmd.Path, cmd.Args[0], cmd.Args[2] = "/proc/self/exe", "@srpinit", "--for-root"
		err = c.Dir.startApart(cmd)
	} else {
		err = cmd.Start()
	}
	return cmd.Process, err
}
