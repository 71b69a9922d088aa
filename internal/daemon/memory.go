package daemon

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

// BecomeFlusher keeps the process's own allocations from waiting for writes to the disks that it serves.
// Linux sets that mark on one thread, and the runtime already has several. So BecomeFlusher marks its thread and
// executes the program again from there. It returns if the process has the mark, or cannot get it.
func BecomeFlusher() error {
	marked, err := unix.PrctlRetInt(unix.PR_GET_IO_FLUSHER, 0, 0, 0, 0)
	if err != nil {
		return fmt.Errorf("become an I/O flusher: %w", err)
	}
	if marked == 1 {
		return nil
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_IO_FLUSHER, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("become an I/O flusher: %w", err)
	}
	program, err := os.Executable()
	if err != nil || !sysfs.At(program).Has("") {
		program = "/proc/self/exe"
	}
	err = unix.Exec(program, os.Args, os.Environ())
	return fmt.Errorf("execute %s again: %w", program, err)
}

// PinMemory keeps the process from being killed or paged out when memory is short. It also sets the process's name.
// It goes on after a failure.
func PinMemory() error {
	self := sysfs.At("/proc/self")
	// Started as /proc/self/exe, the process would go by "exe".
	nameErr := self.Write("comm", strings.TrimPrefix(filepath.Base(os.Args[0]), "@"))
	oomErr := self.Write("oom_score_adj", "-1000")
	if !mayLockAll() {
		return errors.Join(nameErr, oomErr, errors.New("the memlock limit does not allow locking all memory"))
	}
	// Without ONFAULT this would fill the runtime's large, empty tables.
	lockErr := os.NewSyscallError("mlockall", unix.Mlockall(unix.MCL_CURRENT|unix.MCL_FUTURE|unix.MCL_ONFAULT))
	if err := errors.Join(nameErr, oomErr, lockErr); err != nil {
		return err
	}
	mappings := self.Text("maps")
	if self.Err != nil {
		return self.Err
	}
	return lockMappedFiles(mappings)
}

// mayLockAll reports whether no limit applies to locked memory. Under a limit, mlockall would make later mappings fail,
// and the runtime ends the process if it cannot map a thread's stack.
func mayLockAll() bool { return verbs.CheckMemlock(math.MaxInt64/2) == nil }

// lockMappedFiles reads in and locks each readable file in the text of /proc/self/maps,
// so that code that has yet to run needs no disk.
func lockMappedFiles(mappings string) error {
	for line := range strings.Lines(mappings) {
		var from, to uintptr
		_, err := fmt.Sscanf(line, "%x-%x r", &from, &to)
		if err != nil || !strings.Contains(line, " /") {
			continue
		}
		_, _, errno := unix.Syscall(unix.SYS_MLOCK, from, to-from, 0)
		if errno != 0 {
			return os.NewSyscallError("mlock", errno)
		}
	}
	return nil
}

// PostponeCollection keeps the collector from delaying a boot, which waits for this process. The buffers of the first
// port would start it. So for a few seconds, or until stop, the heap may grow further than usual.
func PostponeCollection() (stop func()) {
	const percent, period = 400, 5 * time.Second // our choices
	usual := debug.SetGCPercent(percent)
	restore := sync.OnceFunc(func() { debug.SetGCPercent(usual) })
	timer := time.AfterFunc(period, restore)
	return func() {
		timer.Stop()
		restore()
	}
}

// trimPause is our choice: it keeps a burst of requests from spending much of its time on collections.
const trimPause = 20 * time.Millisecond

// trimmer gives the memory of ended sessions back to the kernel.
//
// The runtime alone does that too late for a process whose memory is locked. Each local port has megabytes of buffers,
// an ended session keeps its port reachable for two collections, and the heap's limit grows with what is reachable.
type trimmer struct {
	due chan struct{}
}

func newTrimmer() trimmer { return trimmer{due: make(chan struct{}, 1)} }

// request asks for a trim, and does not wait for it.
func (t trimmer) request() {
	select {
	case t.due <- struct{}{}:
	default:
	}
}

// run does the trims until ctx ends.
func (t trimmer) run(ctx context.Context) {
	for {
		select {
		case <-t.due:
		case <-ctx.Done():
			return
		}
		runtime.GC() // what a sync.Pool holds outlasts one collection
		debug.FreeOSMemory()
		ctxtime.Sleep(ctx, trimPause)
	}
}
