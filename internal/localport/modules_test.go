package localport

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestMissingModulesFollowTheLoadedDrivers(t *testing.T) {
	root := t.TempDir()
	for _, module := range []string{"mlx4_core", "bnxt_en", "mlx5_core", "mlx5_ib", "qede", "cxgb4"} {
		check.NoError(t, os.MkdirAll(filepath.Join(root, "sys/module", module), 0o755))
	}
	check.NoError(t, os.Mkdir(filepath.Join(root, "proc"), 0o755))
	check.NoError(t, os.WriteFile(filepath.Join(root, "proc/cmdline"), []byte("modprobe.blacklist=qedr"), 0o600))
	check.DeepEqual(t, MissingModules(root), []string{"bnxt_re", "mlx4_ib"})
}
