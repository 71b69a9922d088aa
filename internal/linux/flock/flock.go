// Package flock excludes other processes through a file.
package flock

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// Mode says whom a lock excludes.
type Mode int

// The modes.
const (
	Shared    Mode = unix.LOCK_SH
	Exclusive Mode = unix.LOCK_EX
)

// Lock makes the file and its directory if need be, and waits for the lock. When ctx ends, it returns the cause.
func Lock(ctx context.Context, path string, mode Mode) (unlock func(), err error) {
	f, err := Open(ctx, path, mode)
	if err != nil {
		return nil, err
	}
	return func() { _ = f.Close() }, nil
}

// Open is [Lock] for a lock that a child may inherit. It lasts until every process has closed the file.
func Open(ctx context.Context, path string, mode Mode) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	for {
		err = unix.Flock(int(f.Fd()), int(mode)|unix.LOCK_NB)
		if err == nil {
			return f, nil
		}
		if !errors.Is(err, unix.EWOULDBLOCK) {
			return nil, errors.Join(&os.PathError{Op: "lock", Path: path, Err: err}, f.Close())
		}
		select {
		case <-time.After(10 * time.Millisecond):
		case <-ctx.Done():
			_ = f.Close()
			return nil, context.Cause(ctx)
		}
	}
}
