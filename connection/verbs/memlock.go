package verbs

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// MemlockError says that RLIMIT_MEMLOCK is too low. Its values are in bytes.
type MemlockError struct {
	// Need includes what the process has pinned already.
	Limit, Need int64
}

func (e *MemlockError) Error() string {
	return fmt.Sprintf("the memlock limit is %d KiB, and the adapter needs %d KiB", e.Limit>>10, (e.Need+1023)>>10)
}

// CheckMemlock returns a [*MemlockError] unless the process may pin that many more bytes.
func CheckMemlock(need int64) error {
	if hasIPCLock() {
		return nil
	}
	return checkLimit(need)
}

// checkLimit is CheckMemlock for a process that has no privilege.
func checkLimit(need int64) error {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		return os.NewSyscallError("getrlimit", err)
	}
	need += pinnedNow()
	if uint64(need) <= limit.Cur {
		return nil
	}
	return &MemlockError{Limit: int64(limit.Cur), Need: need}
}

// hasIPCLock reports whether the process seems exempt from the limit. In a user namespace it is not.
func hasIPCLock() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
}

func pinnedNow() int64 {
	status, _ := os.ReadFile("/proc/self/status") // without it, the figure is too low
	_, rest, _ := strings.Cut(string(status), "VmPin:")
	var kib int64
	_, _ = fmt.Sscan(rest, &kib)
	return kib << 10
}
