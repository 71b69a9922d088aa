package ibsrp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// helper is this process's one [Helper]. It is started when first needed, and again if it has died.
var helper helperProcess

type helperProcess struct {
	mu    sync.Mutex
	cmd   *exec.Cmd // nil while there is none
	input *os.File
}

// PrepareLogins implements Kernel.
func (Linux) PrepareLogins() {
	helper.mu.Lock()
	defer helper.mu.Unlock()
	_ = helper.start() // the login tries again, and reports it
}

// start starts the helper, unless there is one. The caller holds the lock.
func (h *helperProcess) start() error {
	if h.cmd != nil {
		return nil
	}
	ours, theirs, err := socketPair(unix.SOCK_SEQPACKET)
	if err != nil {
		return err
	}
	defer theirs.Close()
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{HelperName}, Env: []string{}, Dir: "/",
		Stdin: theirs, SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	if err := cmd.Start(); err != nil {
		return errors.Join(err, ours.Close())
	}
	h.cmd, h.input = cmd, ours
	return nil
}

func (h *helperProcess) send(j job, lock, reply *os.File) (err error) {
	message, err := json.Marshal(j)
	if err != nil {
		return err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for range 2 {
		if err := h.start(); err != nil {
			return err
		}
		rights := unix.UnixRights(int(lock.Fd()), int(reply.Fd()))
		err = unix.Sendmsg(int(h.input.Fd()), message, rights, nil, unix.MSG_NOSIGNAL)
		if !errors.Is(err, unix.EPIPE) && !errors.Is(err, unix.ECONNRESET) {
			return err
		}
		_ = h.input.Close()
		_ = h.cmd.Wait() // it has died
		h.cmd = nil
	}
	return err
}

// socketPair returns two ends. Only the first takes deadlines, and only of a stream.
func socketPair(kind int) (ours, theirs *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, kind|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	_ = unix.SetNonblock(fds[0], kind == unix.SOCK_STREAM) // it cannot fail on a new socket
	return os.NewFile(uintptr(fds[0]), "helper"), os.NewFile(uintptr(fds[1]), "parent"), nil
}

// AddTarget implements Kernel, through [Helper].
func (Linux) AddTarget(ctx context.Context, w AddTarget, lock *os.File) (done func(), err error) {
	conn, theirs, err := socketPair(unix.SOCK_STREAM)
	if err != nil {
		return nil, err
	}
	err = helper.send(job{AddTarget: w}, lock, theirs)
	_ = theirs.Close()
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("start the process that logs in: %w", err)
	}
	var result outcome
	stop := context.AfterFunc(ctx, func() { _ = conn.SetReadDeadline(time.Now()) })
	err = json.NewDecoder(conn).Decode(&result)
	if !stop() { // the helper finishes the login, if there is one
		_ = conn.Close()
		return nil, context.Cause(ctx)
	}
	done = func() { awaitEnd(conn) }
	switch {
	case err != nil:
		err = errors.New("the process that logs in has been killed")
	case result.Errno != 0:
		err = result.Errno
	case result.Failure != "":
		err = errors.New(result.Failure)
	default:
		return done, nil
	}
	done()
	return nil, err
}

// awaitEnd ends our side, and waits until the helper has done with the port.
func awaitEnd(conn *os.File) {
	defer conn.Close()
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_WR) })
		_, _ = io.Copy(io.Discard, conn)
	}
}
