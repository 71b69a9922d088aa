package kernel_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
)

// keepBusy has a disk complete requests, with many in flight, until stop is called.
func keepBusy(t *testing.T, m *fakehost.Machine, disk string) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var load sync.WaitGroup
	load.Go(func() {
		for reads := 1; ctx.Err() == nil; reads++ {
			_ = m.Put("sys/class/block/"+disk, fmt.Sprintf("stat %d 0 8 1 0 0 0 0 60 0 0", reads))
			ctxtime.Sleep(ctx, 777*time.Millisecond)
		}
	})
	return func() {
		cancel()
		load.Wait()
	}
}

func TestSilentTargetIsInTrouble(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		m.Silent = true
		for range 2 { // the second finds the lock of the first one's command
			a := checked(t, m.Host(t))
			check.That(t, strings.Contains(a.Trouble, "not answered for LUN 1"), "got %+v", a)
			time.Sleep(time.Minute)
		}
		m.Silent = false
		m.Answer()
		a := checked(t, h)
		check.Equal(t, a.Trouble+a.Unchecked, "")
	})
}

func TestBusyDiskMayAnswerLate(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		defer keepBusy(t, m, "sda")()
		defer m.Answer()
		m.Silent = true
		for range 2 {
			a := checked(t, h)
			check.Equal(t, a.Trouble+a.Disks[0].Problem, "")
			time.Sleep(time.Minute)
		}
	})
}

func TestSilentDiskBesideABusyOne(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		m.Map(2, fakesys.DefaultUnit)
		rescan(t, h)
		defer keepBusy(t, m, "sdac")()
		defer m.Answer()
		m.Silent = true
		a := checked(t, h)
		check.Equal(t, a.Trouble+a.Disks[0].Problem, "")
		time.Sleep(time.Minute)
		a = checked(t, h)
		check.Equal(t, a.Disks[0].Fault, backend.FaultRefusing)
		check.Equal(t, a.Trouble+a.Disks[1].Problem, "")
	})
}

func TestAnotherCheckIsNoTrouble(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		for lun := range uint64(8) {
			m.Map(lun+2, fakesys.DefaultUnit)
		}
		rescan(t, h)
		m.AnswerTime = 2 * time.Second
		s := kernel.SessionOf(listed(t, h)[0])
		disks, _ := h.Driver.Disks(s)
		var other sync.WaitGroup
		defer other.Wait()
		other.Go(func() { _, _ = h.Driver.Examine(t.Context(), s, disks) })
		time.Sleep(time.Second)
		a := checked(t, h)
		check.That(t, a.Trouble == "" && a.Unchecked != "", "got %+v", a)
	})
}
