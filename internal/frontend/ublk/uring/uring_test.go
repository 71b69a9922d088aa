package uring

import (
	"context"
	"errors"
	"os"
	"runtime"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func newRing(t *testing.T, size int) *Ring {
	t.Helper()
	r, err := New(size)
	if errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EPERM) || errors.Is(err, unix.EINVAL) {
		t.Skip("this machine has no io_uring with large entries:", err)
	}
	check.NoError(t, err)
	t.Cleanup(func() { check.NoError(t, r.Close()) })
	return r
}

func TestSizesAreTheKernels(t *testing.T) {
	check.Equal(t, unsafe.Sizeof(params{}), 120)
	check.Equal(t, unsafe.Sizeof(sqe{}), 128)
	check.Equal(t, unsafe.Offsetof(sqe{}.cmd), 48)
	check.Equal(t, unsafe.Sizeof(Completion{}), 16)
}

// A pipe takes no commands, so the kernel refuses each, and in order.
func TestEveryCommandCompletesOnceAsTheRingWraps(t *testing.T) {
	const size, total = 4, 1000
	r := newRing(t, size)
	pipe, other, err := os.Pipe()
	check.NoError(t, err)
	defer pipe.Close()
	defer other.Close()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for n := range uint64(size) {
		Push(r, int(pipe.Fd()), 0, n, n)
	}
	check.NoError(t, r.Submit())
	for next := range uint64(total) {
		c, err := r.Await(t.Context())
		check.NoError(t, err)
		check.Equal(t, c.UserData, next)
		check.ErrorIs(t, c.Err(), unix.EOPNOTSUPP)
		Push(r, int(pipe.Fd()), 0, next+size, next)
		check.NoError(t, r.Submit())
	}
}

func TestAwaitEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancelCause(t.Context())
	reason := errors.New("enough")
	cancel(reason)
	_, err := newRing(t, 1).Await(ctx)
	check.ErrorIs(t, err, reason)
}
