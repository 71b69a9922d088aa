package multipath

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestFailedPathsInAStatus(t *testing.T) {
	m := Map{blockdev.Device{Root: t.TempDir(), Path: "/dev/dm-0"}}
	block := filepath.Join(m.Root, "sys/class/block")
	for name, number := range map[string]string{"sda": "8:0", "sdb": "8:16", "sdk": "8:160"} {
		check.NoError(t, os.MkdirAll(filepath.Join(block, "dm-0/slaves", name), 0o755))
		check.NoError(t, os.MkdirAll(filepath.Join(block, name), 0o755))
		check.NoError(t, os.WriteFile(filepath.Join(block, name, "dev"), []byte(number+"\n"), 0o600))
	}
	check.DeepEqual(t, m.failedIn("2 0 1 0 2 1 A 0 2 2 8:0 A 0 0 1 8:16 A 3 0 1 E 0 1 2 8:160 F 1 0 1"),
		[]string{"/dev/sdk"})
	check.DeepEqual(t, m.failedIn("2 0 1 0 2 1 A 0 2 2 8:0"), nil)
}
