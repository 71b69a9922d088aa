package up

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestAChangedFileLeavesADiskThatAProcessHasOpen(t *testing.T) {
	for name, file := range map[string]string{
		"deny":    named + "deny: [{ioc_guid: a00}]",
		"removed": "targets: []",
		"luns":    "targets: [{name: t, address: 0000000000000a00, luns: [9]}]",
	} {
		t.Run(name, func(t *testing.T) {
			onTwoPaths(t, func(t *testing.T, n array) {
				n.up(named)
				fd := filepath.Join(string(n.Tree), "proc/99999999/fd/3")
				check.NoError(t, os.MkdirAll(filepath.Dir(fd), 0o755))
				check.NoError(t, os.Symlink("/dev/sda", fd))
				m := n.machine(file, "timeout=1s")
				plan, err := m.Plan(t.Context())
				check.NoError(t, err)
				done, _ := n.try(m)
				for _, steps := range [][]Step{plan, done} {
					check.That(t, steps[0].failed(), "the steps are %+v", steps)
					check.ErrorHas(t, steps[0].Errs[0], "is open in")
				}
				_, sessions := m.Health(t.Context())
				check.That(t, slices.Contains(devicesOf(sessions), "/dev/sda"), "left are %v", devicesOf(sessions))

				check.NoError(t, os.Remove(fd))
				_, _ = n.try(m) // the target has nothing left that the file may have
				_, sessions = m.Health(t.Context())
				check.Equal(t, len(devicesOf(sessions)), 0)
			})
		})
	}
}
