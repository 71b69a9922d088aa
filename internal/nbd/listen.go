package nbd

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/url"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// ErrPath says that no socket can be made at a path.
var ErrPath = errors.New("unusable socket path")

// Listen makes a unix socket that only its owner can use, replacing one that a dead
// process left behind. If a live one is there, the error wraps [syscall.EADDRINUSE].
func Listen(ctx context.Context, path string) (net.Listener, error) {
	if strings.HasPrefix(path, "@") { // an abstract socket would have no owner
		path = "./" + path
	}
	if limit := len(unix.RawSockaddrUnix{}.Path) - 1; len(path) > limit {
		return nil, fmt.Errorf("%w: it has %d bytes, and the limit is %d", ErrPath, len(path), limit)
	}
	if info, err := os.Lstat(path); err == nil {
		if info.Mode().Type() != fs.ModeSocket {
			return nil, fmt.Errorf("%w: %q exists and is not a socket", ErrPath, path)
		}
		conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
		if err == nil {
			_ = conn.Close()
		}
		if !errors.Is(err, syscall.ECONNREFUSED) {
			return nil, fmt.Errorf("another process serves the socket %q: %w", path, syscall.EADDRINUSE)
		}
		if err := os.Remove(path); err != nil {
			return nil, err
		}
	}
	// The file takes the mode that the socket has when it is bound, so it is never open to others.
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		var err error
		return errors.Join(raw.Control(func(fd uintptr) { err = unix.Fchmod(int(fd), 0o600) }), err)
	}}
	listener, err := config.Listen(ctx, "unix", path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil, fmt.Errorf("%w: %w", ErrPath, err)
	}
	return listener, err
}

// URI returns the address of an export, as NBD clients take it.
func URI(export, socket string) string {
	return "nbd+unix:///" + export + "?socket=" + strings.NewReplacer("+", "%20", "%2F", "/").Replace(url.QueryEscape(socket))
}
