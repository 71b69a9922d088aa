package blockdev

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// FlushCommand is the hidden command of this program that calls [FlushHere] on its argument.
const FlushCommand = "flush"

// Flush makes a device's writes durable. A flush over a dead path cannot be interrupted, and would keep
// this process from exiting, so a child makes it. When ctx ends, that child is left to finish by itself.
func Flush(ctx context.Context, path string) error {
	read, write, err := os.Pipe()
	if err != nil {
		return err
	}
	defer read.Close()
	child := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{"srpinit", FlushCommand, path}, Stdout: write, Env: []string{},
	}
	err = child.Start()
	_ = write.Close() // the child has its own copy
	if err != nil {
		return err
	}
	stop := context.AfterFunc(ctx, func() { _ = read.SetReadDeadline(time.Now()) })
	defer stop()
	failure, err := io.ReadAll(read)
	if err != nil {
		return errors.Join(context.Cause(ctx), child.Process.Release())
	}
	err = child.Wait()
	if len(failure) == 0 {
		return err
	}
	if cause, ok := strings.CutPrefix(string(failure), ErrCache.Error()); ok {
		return fmt.Errorf("%w%s", ErrCache, cause)
	}
	return errors.New(string(failure))
}

// ErrCache says that every write has reached the disk, and only the flush of the disk's own cache has failed.
var ErrCache = errors.New("the disk does not flush its cache")

// FlushHere flushes a device in this process.
func FlushHere(path string) error {
	f, err := Device{Path: path}.open(0)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := unix.SyncFileRange(int(f.Fd()), 0, 0, unix.SYNC_FILE_RANGE_WRITE_AND_WAIT); err != nil {
		return os.NewSyscallError("write cached data", err)
	}
	if err := f.Sync(); err != nil {
		return fmt.Errorf("%w: %w", ErrCache, err)
	}
	return nil
}
