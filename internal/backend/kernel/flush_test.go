package kernel_test

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
)

func TestAnotherPathsFlushCoversOnlyEarlierWrites(t *testing.T) {
	for _, lateWrite := range []bool{false, true} {
		fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
			attached, _ := m.Login(t, fakehost.Controller, resolve.Options{})
			standby := filepath.Base(attached[1].Disks[0].Device)
			written := func(sectors int) {
				check.NoError(t, m.Put("sys/class/block/"+standby, "queue/iostats 1",
					fmt.Sprintf("stat 0 0 0 0 1 0 %d 0 0 0 0 0 0 0 0", sectors)))
			}
			written(8)
			m.FlushErrors = map[string]error{standby: blockdev.ErrCache}
			h := m.Host(t)
			_, failures := h.Logout(t.Context(), attached[:1], false)
			check.Equal(t, len(failures), 0)
			if lateWrite {
				written(16)
			}
			_, failures = h.Logout(t.Context(), attached[1:], false)
			check.That(t, len(failures) > 0 == lateWrite, "got %v", failures)
		}, fakehost.Left)
	}
}
