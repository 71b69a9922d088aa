package daemon

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// BecomeFlusher keeps the process's own allocations from waiting for writes to the disks that it serves.
// The mark is a thread's, and the runtime already has several, so it marks one and executes the program
// again from there. It returns if the process has the mark, or cannot get it.
func BecomeFlusher() error {
	if marked, err := unix.PrctlRetInt(unix.PR_GET_IO_FLUSHER, 0, 0, 0, 0); err != nil || marked == 1 {
		return err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_IO_FLUSHER, 1, 0, 0, 0); err != nil {
		return err
	}
	program, err := os.Executable()
	if err != nil || !sysfs.At(program).Has("") {
		program = "/proc/self/exe"
	}
	return unix.Exec(program, os.Args, os.Environ())
}

// StayResident keeps the process from being killed or paged out when memory is short.
func StayResident() error {
	self := sysfs.At("/proc/self")
	comm := strings.TrimPrefix(filepath.Base(os.Args[0]), "@") // started as /proc/self/exe, it would go by "exe"
	// Without ONFAULT this would fill the runtime's large, empty tables.
	err := errors.Join(self.Write("comm", comm), self.Write("oom_score_adj", "-1000"), unix.Mlockall(unix.MCL_CURRENT|unix.MCL_FUTURE|unix.MCL_ONFAULT))
	for line := range strings.Lines(self.Text("maps")) { // code that has yet to run must not need a disk either
		var from, to uintptr
		if _, scanErr := fmt.Sscanf(line, "%x-%x r", &from, &to); scanErr == nil && err == nil && strings.Contains(line, " /") {
			if _, _, errno := unix.Syscall(unix.SYS_MLOCK, from, to-from, 0); errno != 0 {
				err = errno
			}
		}
	}
	return errors.Join(err, self.Err)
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
		sleep(ctx, trimPause)
	}
}
