// Package tool runs the system's programs that work on disks.
//
// It never ends one. They change what is on a disk, and may be in a read that nothing can interrupt.
package tool

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/wire"
)

// MissingError is the name of a program that the machine lacks.
type MissingError string

func (e MissingError) Error() string { return "the program " + string(e) + " is not installed" }

// ExitError says that a program has failed.
type ExitError struct {
	Name string
	// Code is -1 after a signal.
	Code int
	// Text is the end of its messages, as one line that is safe to print.
	Text string
}

func (e *ExitError) Error() string {
	if e.Code < 0 {
		return fmt.Sprintf("a signal has ended %s: %s", e.Name, e.Text)
	}
	return fmt.Sprintf("%s has exited with code %d: %s", e.Name, e.Code, e.Text)
}

// ErrRunning says that a program has been left to finish by itself.
var ErrRunning = errors.New("is still running")

// Find returns the path of a program on the machine at root. It also looks where the PATH of cron or su does not.
func Find(root, name string) (string, error) {
	for _, dir := range append(filepath.SplitList(os.Getenv("PATH")), "/usr/sbin", "/sbin") {
		if path, err := exec.LookPath(filepath.Join(root, dir, name)); err == nil && filepath.IsAbs(dir) {
			return path, nil
		}
	}
	return "", MissingError(name)
}

// Process is a program that has been started.
type Process struct {
	cmd *exec.Cmd
	// stdout and stderr are files in memory. With pipes, the end of this process would kill the program.
	stdout, stderr *os.File
}

// Start starts a program in a session of its own, out of reach of the terminal's signals.
// The caller must close the result.
func Start(root, name string, args ...string) (*Process, error) {
	path, err := Find(root, name)
	if err != nil {
		return nil, err
	}
	p := new(Process)
	for _, output := range []**os.File{&p.stdout, &p.stderr} {
		fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC)
		if err != nil {
			p.Close()
			return nil, fmt.Errorf("start %s: %w", name, err)
		}
		*output = os.NewFile(uintptr(fd), name)
	}
	p.cmd = &exec.Cmd{
		Path: path, Args: append([]string{name}, args...), Stdout: p.stdout, Stderr: p.stderr,
		Env: environment(root), SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	if err := p.cmd.Start(); err != nil {
		p.Close()
		return nil, fmt.Errorf("start %s: %w", name, err)
	}
	return p, nil
}

func environment(root string) []string {
	env := append(os.Environ(), "LC_ALL=C", "LVM_SUPPRESS_FD_WARNINGS=1")
	if _, err := os.Stat(filepath.Join(root, "/run/udev/control")); err != nil {
		env = append(env, "DM_DISABLE_UDEV=1") // or Debian's lvm makes no node in /dev, and then misses it
	}
	return env
}

// Our choices.
const (
	exitPoll = 10 * time.Millisecond
	// mostOutput holds LVM's report of 100,000 volumes.
	mostOutput = 32 << 20
	// mostMessages is how many bytes of a program's last messages an error has.
	mostMessages = 400
)

// Wait returns the program's output. If ctx ends first, it fails with [ErrRunning], and may be called again.
func (p *Process) Wait(ctx context.Context) ([]byte, error) {
	name := p.cmd.Args[0]
	for !p.hasEnded() {
		if ctx.Err() != nil {
			return nil, fmt.Errorf("%s %w, as process %d", name, ErrRunning, p.cmd.Process.Pid)
		}
		ctxtime.Sleep(ctx, exitPoll)
	}
	err := p.cmd.Wait()
	if exit, failed := errors.AsType[*exec.ExitError](err); failed {
		text := strings.Join(strings.Fields(tail(p.stdout)+" "+tail(p.stderr)), " ")
		return nil, &ExitError{Name: name, Code: exit.ExitCode(), Text: wire.Printable(strings.TrimSuffix(text, "."))}
	} else if err != nil {
		return nil, fmt.Errorf("wait for %s: %w", name, err)
	}
	return io.ReadAll(io.NewSectionReader(p.stdout, 0, mostOutput))
}

func (p *Process) hasEnded() bool {
	var info unix.Siginfo
	err := unix.Waitid(unix.P_PID, p.cmd.Process.Pid, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil)
	return err != nil || info.Signo != 0
}

// tail returns the last lines of an output.
func tail(output *os.File) string {
	info, err := output.Stat()
	if err != nil {
		return ""
	}
	start := max(0, info.Size()-mostMessages)
	b, _ := io.ReadAll(io.NewSectionReader(output, start, mostMessages)) // the exit code says enough without them
	if _, rest, cut := strings.Cut(strings.TrimSpace(string(b)), "\n"); cut && start > 0 {
		return rest
	}
	return string(b)
}

// Close leaves the program to itself, if it still runs.
func (p *Process) Close() {
	_ = p.stdout.Close() // they were only read
	_ = p.stderr.Close()
}

// Run is [Start] and [Process.Wait].
func Run(ctx context.Context, root, name string, args ...string) ([]byte, error) {
	if ctx.Err() != nil {
		return nil, fmt.Errorf("start %s: %w", name, context.Cause(ctx))
	}
	p, err := Start(root, name, args...)
	if err != nil {
		return nil, err
	}
	defer p.Close()
	return p.Wait(ctx)
}
