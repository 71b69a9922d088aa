package unixsock

import (
	"context"
	"net"
	"sync"
)

// Listener listens on a socket file, and can make that again if it is deleted.
type Listener struct {
	mu     sync.Mutex
	file   *socketFile
	closed bool
}

// Listen makes a unix socket that only its owner can use, replacing one that a dead
// process left behind. If a live one is there, the error wraps [syscall.EADDRINUSE].
func Listen(ctx context.Context, path string) (*Listener, error) {
	file, err := listen(ctx, path)
	if err != nil {
		return nil, err
	}
	return &Listener{file: file}, nil
}

func (l *Listener) current() *socketFile {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.file
}

// Accept implements [net.Listener].
func (l *Listener) Accept() (net.Conn, error) {
	for {
		file := l.current()
		conn, err := file.Accept()
		if err == nil || l.current() == file {
			return conn, err
		}
	}
}

// Addr implements [net.Listener].
func (l *Listener) Addr() net.Addr { return l.current().Addr() }

// Close also removes the file, unless another has taken its name.
func (l *Listener) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	return l.file.Close()
}

// Check fails if no client can connect, because the file has been deleted or replaced.
func (l *Listener) Check() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.file.check()
}

// Restore makes the file again as Listen does, if Check would fail. It reports whether it did.
// The connections that have been accepted stay open.
func (l *Listener) Restore(ctx context.Context) (bool, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return false, net.ErrClosed
	}
	if l.file.check() == nil {
		return false, nil
	}
	file, err := listen(ctx, l.file.path)
	if err != nil {
		return false, err
	}
	_ = l.file.Close() // nobody can reach it
	l.file = file
	return true, nil
}
