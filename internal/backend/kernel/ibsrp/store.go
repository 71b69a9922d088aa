package ibsrp

import (
	"context"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Store implements Kernel. When ctx ends it interrupts the write, and waits for it.
// That is not safe for a login by IB CM: see [Helper].
//
// A signal ends a login, but Go's handlers make the kernel restart the call. So the
// descriptor is first replaced by one that cannot be written, on which the restart fails.
func (Linux) Store(ctx context.Context, path, value string) error {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &os.PathError{Op: "open", Path: path, Err: err}
	}
	defer unix.Close(fd)
	unwritable, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(unwritable)

	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	thread, interrupted := unix.Gettid(), make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(interrupted)
		if unix.Dup3(unwritable, fd, unix.O_CLOEXEC) == nil {
			_ = unix.Tgkill(unix.Getpid(), thread, unix.SIGURG) // the runtime ignores a stray one
		}
	})
	_, err = unix.Write(fd, []byte(value))
	if !stop() {
		<-interrupted
		if err != nil {
			return context.Cause(ctx)
		}
	}
	return err
}
