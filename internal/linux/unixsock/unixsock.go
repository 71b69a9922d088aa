// Package unixsock listens on a socket file that only its owner can use.
package unixsock

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// ErrPath says that no socket can be made at a path.
var ErrPath = errors.New("unusable socket path")

// listen makes the socket of a [Listener].
func listen(ctx context.Context, path string) (*socketFile, error) {
	if strings.HasPrefix(path, "@") { // an abstract socket would have no owner
		path = "./" + path
	}
	if limit := len(unix.RawSockaddrUnix{}.Path) - 1; len(path) > limit {
		return nil, fmt.Errorf("%w: it has %d bytes, and the limit is %d", ErrPath, len(path), limit)
	}
	// The file takes the mode that the socket has when it is bound, so it is never open to others.
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		var err error
		controlErr := raw.Control(func(fd uintptr) { err = unix.Fchmod(int(fd), 0o600) })
		return errors.Join(controlErr, err)
	}}
	var listener net.Listener
	err := removeStale(ctx, path)
	if err == nil {
		listener, err = config.Listen(ctx, "unix", path)
	}
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, err
	} else if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrPath, err)
	}
	if l, ok := listener.(*net.UnixListener); ok {
		l.SetUnlinkOnClose(false)
	}
	made, _ := os.Lstat(path) // if it is gone already, there is nothing of ours to remove
	return &socketFile{listener, path, made}, nil
}

func removeStale(ctx context.Context, path string) error {
	info, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if info.Mode().Type() != fs.ModeSocket {
		return fmt.Errorf("%q exists and is not a socket", path)
	}
	switch conn, err := new(net.Dialer).DialContext(ctx, "unix", path); {
	case errors.Is(err, syscall.ECONNREFUSED):
		return os.Remove(path)
	case err != nil:
		return err
	default:
		_ = conn.Close()
		return fmt.Errorf("another process serves the socket %q: %w", path, syscall.EADDRINUSE)
	}
}

// socketFile removes its file when closed, unless another has taken that name.
type socketFile struct {
	net.Listener
	path string
	made fs.FileInfo
}

// check fails unless the path still leads to this socket.
func (s *socketFile) check() error {
	now, err := os.Lstat(s.path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("the socket %q has been deleted", s.path)
	case err != nil:
		return fmt.Errorf("the socket cannot be reached: %w", err)
	case !os.SameFile(now, s.made):
		return fmt.Errorf("the socket %q has been replaced by another file", s.path)
	}
	return nil
}

func (s *socketFile) Close() error {
	if s.check() == nil {
		_ = os.Remove(s.path) // a leftover is replaced next time
	}
	s.made = nil
	return s.Listener.Close()
}
