package boot

import (
	"os"
	"runtime"
	"slices"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// yieldThread gives the calling goroutine a thread of the lowest priority, for the rest of its life.
// On a machine with one processor, its work then fills the pauses in which the others wait for the network.
func yieldThread() {
	runtime.LockOSThread() // never unlocked, so that nothing else gets the thread, or inherits its priority
	const lowest = 19
	_ = unix.Setpriority(unix.PRIO_PROCESS, unix.Gettid(), lowest) // the work is done at any
}

// batchSlack is our choice: by how many nanoseconds a timer may be late during [Batch].
const batchSlack = "4000000"

// Batch makes the threads of this process, and the processes that it starts, switch less often: one that wakes does
// not interrupt another, and their timers are coarse. It does so only on a machine with one processor. There, the
// monitor of each Go runtime would otherwise interrupt the work up to 50,000 times a second.
//
// It is for the first process of an initramfs. restore gives every thread that has those settings the usual ones.
func Batch() (restore func()) {
	if runtime.NumCPU() > 1 {
		return func() {}
	}
	return batch(func() []int { return numbersIn("/proc") })
}

// batch is [Batch] on any machine. processes lists those that may have inherited the settings.
func batch(processes func() []int) (restore func()) {
	usualSlack := sysfs.At("/proc/self").Text("timerslack_ns")
	if usualSlack == "" || policyOf(0) != unix.SCHED_NORMAL {
		return func() {}
	}
	for _, thread := range numbersIn("/proc/self/task") {
		if setPolicy(thread, unix.SCHED_BATCH) == nil { // first, as it is what restore looks for
			setSlack(thread, batchSlack)
		}
	}
	return func() {
		var found []int
		for changed := true; changed; { // a thread may start another meanwhile
			changed = false
			for _, pid := range processes() {
				if policyOf(pid) == unix.SCHED_BATCH || pid == unix.Getpid() || slices.Contains(found, pid) {
					found = append(found, pid)
					changed = endBatch(pid, usualSlack) || changed
				}
			}
		}
	}
}

// endBatch restores the threads of one process, and reports whether it has changed any.
func endBatch(pid int, slack string) (changed bool) {
	for _, thread := range numbersIn("/proc/" + strconv.Itoa(pid) + "/task") {
		if policyOf(thread) == unix.SCHED_BATCH {
			setSlack(thread, slack)
			changed = setPolicy(thread, unix.SCHED_NORMAL) == nil || changed
		}
	}
	return changed
}

func numbersIn(directory string) (numbers []int) {
	dir, err := os.Open(directory)
	if err != nil {
		return nil
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(0) // a process may have just ended
	for _, name := range names {
		if n, err := strconv.Atoi(name); err == nil {
			numbers = append(numbers, n)
		}
	}
	return numbers
}

// policyOf returns -1 for a thread that has ended.
func policyOf(thread int) int {
	policy, _, _ := unix.RawSyscall(unix.SYS_SCHED_GETSCHEDULER, uintptr(thread), 0, 0)
	return int(policy)
}

// setPolicy leaves the thread's nice value as it is, unlike [unix.SchedSetAttr].
func setPolicy(thread, policy int) error {
	var priority int32
	_, _, errno := unix.RawSyscall(unix.SYS_SCHED_SETSCHEDULER, uintptr(thread), uintptr(policy),
		uintptr(unsafe.Pointer(&priority)))
	if errno != 0 {
		return errno
	}
	return nil
}

func setSlack(thread int, nanoseconds string) {
	_ = sysfs.At("/proc", strconv.Itoa(thread)).Write("timerslack_ns", nanoseconds) // it may have just ended
}
