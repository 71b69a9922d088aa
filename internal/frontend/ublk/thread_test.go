package ublk

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestTheQueuesThreadHasEndedBeforeItsRingIsClosed(t *testing.T) {
	for range 200 {
		var thread int
		runOnOwnThread(func() { thread = unix.Gettid() })
		check.That(t, thread != 0, "it did not run")
		err := unix.Tgkill(os.Getpid(), thread, 0)
		check.ErrorIs(t, err, unix.ESRCH)
	}
}
