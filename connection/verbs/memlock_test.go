package verbs

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestTheMemlockLimitIsNamed(t *testing.T) {
	var was unix.Rlimit
	check.NoError(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &was))
	const limit = 64 << 10
	check.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: was.Max}))
	defer func() { check.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &was)) }()

	check.NoError(t, checkLimit(limit))
	check.ErrorHas(t, checkLimit(limit+1), "limit is 64 KiB, and the adapter needs 65 KiB")
	small, large := Config{Memory: 2 << 20}.Pinned(), Config{}.Pinned()
	check.Equal(t, large-small, 14<<20)
	check.Equal(t, check.ErrorAs[*MemlockError](t, checkLimit(large)).Need, large)
}
