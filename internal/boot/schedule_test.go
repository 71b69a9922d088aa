package boot

import (
	"os"
	"os/exec"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestBatchReachesAChildAndEndsThereToo(t *testing.T) {
	if policyOf(0) != unix.SCHED_NORMAL {
		t.Skip("the test runs under another policy")
	}
	if sysfs.At("/proc", strconv.Itoa(os.Getppid())).Text("timerslack_ns") == "" {
		t.Skip("the slack of another thread takes CAP_SYS_NICE")
	}
	slackOf := func(thread int) string { return sysfs.At("/proc", strconv.Itoa(thread)).Text("timerslack_ns") }
	usual := slackOf(os.Getpid())
	child := exec.CommandContext(t.Context(), "cat")
	input, err := child.StdinPipe()
	check.NoError(t, err)

	restore := batch(func() []int { return []int{os.Getpid(), child.Process.Pid} })
	check.NoError(t, child.Start())
	inherited := policyOf(child.Process.Pid)
	restore()

	check.Equal(t, inherited, unix.SCHED_BATCH)
	for _, thread := range append(numbersIn("/proc/self/task"), child.Process.Pid) {
		check.That(t, policyOf(thread) != unix.SCHED_BATCH, "thread %d has kept the policy", thread)
		if slack := slackOf(thread); slack != "" { // reading it takes a capability
			check.Equal(t, slack, usual)
		}
	}
	check.NoError(t, input.Close())
	check.NoError(t, child.Wait())
}

func TestAYieldedThreadHasTheLowestPriority(t *testing.T) {
	priorities := make(chan int)
	go func() {
		yieldThread()
		priority, _ := unix.Getpriority(unix.PRIO_PROCESS, unix.Gettid())
		priorities <- priority
	}()
	const lowest = 1 // the system call returns 20 less the nice value
	check.Equal(t, <-priorities, lowest)
}
