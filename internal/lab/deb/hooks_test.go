//go:build lab

package deb

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestSmokePackagesHaveTheRulesAndTheHooks(t *testing.T) {
	const tools = "usr/share/initramfs-tools/"
	scripts := map[string]string{
		"initramfs-tools/hook":          tools + "hooks/srpinit",
		"initramfs-tools/init-premount": tools + "scripts/init-premount/srpinit",
		"initramfs-tools/local-bottom":  tools + "scripts/local-bottom/srpinit",
	}
	module, _ := filepath.Glob(repository + "/packaging/dracut/*")
	check.That(t, len(module) > 0, "the dracut module has moved")
	for _, file := range module {
		scripts["dracut/"+filepath.Base(file)] = "usr/lib/dracut/modules.d/95srpinit/" + filepath.Base(file)
	}
	fromRPM := rpmRoot(t)
	fromRPM.rpm("--install", rpms["amd64"])
	for lib, r := range map[string]root{"lib": install(t, "amd64"), "usr/lib": fromRPM} {
		run(t, "cmp", repository+"/packaging/udev/61-srpinit.rules", r.path(lib+"/udev/rules.d/61-srpinit.rules"))
		for source, installed := range scripts {
			run(t, "cmp", repository+"/packaging/"+source, r.path(installed))
			info, err := os.Stat(r.path(installed))
			check.NoError(t, err)
			check.That(t, info.Mode() == 0o755, "%s has the mode %v", installed, info.Mode())
		}
	}
}
