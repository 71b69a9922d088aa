package ublk

import (
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// threadPoll is our choice: the pause between looks at a thread that is about to end.
const threadPoll = 200 * time.Microsecond

// runOnOwnThread runs f on a thread that nothing else uses, and returns when the kernel has ended that thread.
func runOnOwnThread(f func()) {
	var thread int
	var running sync.WaitGroup
	running.Go(func() {
		runtime.LockOSThread() // the runtime ends a thread whose goroutine returns with this lock
		if unix.Gettid() == unix.Getpid() {
			// It never ends the main thread. The lock keeps the next goroutine off it.
			defer runtime.UnlockOSThread()
			runOnOwnThread(f)
			return
		}
		thread = unix.Gettid()
		f()
	})
	running.Wait()
	for thread != 0 && unix.Tgkill(unix.Getpid(), thread, 0) == nil {
		time.Sleep(threadPoll)
	}
}
