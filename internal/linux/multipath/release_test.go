package multipath

import (
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestPassingOpenerIsNoUse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := Map{blockdev.Device{Root: t.TempDir(), Path: "/dev/dm-0"}}
		put(t, m.Root, map[string]string{"proc/4194399/comm": "kpartx", "proc/4194399/fd/0": ""})
		descriptor := filepath.Join(m.Root, "proc/4194399/fd/3")
		check.NoError(t, os.Symlink(m.Path, descriptor))
		check.Equal(t, m.inUse(t.Context()), true)
		time.AfterFunc(time.Second, func() { _ = os.Remove(descriptor) })
		check.Equal(t, m.inUse(t.Context()), false)
	})
}
