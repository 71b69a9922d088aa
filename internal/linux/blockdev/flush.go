package blockdev

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/support/fanout"
)

// FlushCommand is the hidden command of this program that calls [ServeFlush] on its arguments.
const FlushCommand = "flush"

// parallelFlushes is our choice.
const parallelFlushes = 16

// flushReport is what the child says of one device.
type flushReport struct {
	Path string
	// Failure is empty if the flush has worked.
	Failure string
}

func (r flushReport) err() error {
	if r.Failure == "" {
		return nil
	}
	if cause, ok := strings.CutPrefix(r.Failure, ErrCache.Error()); ok {
		return fmt.Errorf("%w%s", ErrCache, cause)
	}
	return errors.New(r.Failure)
}

// Flush makes the writes to some devices durable, and returns the result for each. A flush over a dead path cannot be
// interrupted, and would keep this process from exiting, so one child makes them all. When ctx ends, that child is left
// to finish by itself.
func Flush(ctx context.Context, paths []string) []error {
	if len(paths) == 0 {
		return nil
	}
	reported := make(map[string]error)
	ended := runFlush(ctx, paths, func(r flushReport) { reported[r.Path] = r.err() })
	results := make([]error, len(paths))
	for i, path := range paths {
		result, ok := reported[path]
		if !ok {
			result = cmp.Or(ended, errUnreported)
		}
		results[i] = result
	}
	return results
}

var errUnreported = errors.New("the process that flushes has ended without a result")

// runFlush runs the child, and passes its reports on.
func runFlush(ctx context.Context, paths []string, note func(flushReport)) error {
	read, write, err := os.Pipe()
	if err != nil {
		return err
	}
	defer read.Close()
	child := &exec.Cmd{
		Path: "/proc/self/exe", Args: append([]string{"srpinit", FlushCommand}, paths...), Stdout: write, Env: []string{},
	}
	err = child.Start()
	_ = write.Close() // the child has its own copy
	if err != nil {
		return err
	}
	stop := context.AfterFunc(ctx, func() { _ = read.SetReadDeadline(time.Now()) })
	defer stop()
	for reports := json.NewDecoder(read); ; {
		var r flushReport
		err := reports.Decode(&r)
		if errors.Is(err, io.EOF) {
			return child.Wait()
		}
		if err != nil {
			return errors.Join(cmp.Or(context.Cause(ctx), err), child.Process.Release())
		}
		note(r)
	}
}

// ServeFlush is the child of [Flush]. It reports each device as soon as that is done, as another may never be.
func ServeFlush(out io.Writer, paths []string) {
	var reporting sync.Mutex
	fanout.Map(parallelFlushes, paths, func(path string) error {
		r := flushReport{Path: path}
		if err := FlushHere(path); err != nil {
			r.Failure = err.Error()
		}
		reporting.Lock()
		defer reporting.Unlock()
		return json.NewEncoder(out).Encode(r) // the parent may have given up
	})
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
