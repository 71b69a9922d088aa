package boot

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestLinksStayInTheNewRoot(t *testing.T) {
	root := t.TempDir()
	for _, dir := range []string{"usr/sbin", "usr/lib/systemd"} {
		check.NoError(t, os.MkdirAll(filepath.Join(root, dir), 0o755))
	}
	check.NoError(t, os.WriteFile(filepath.Join(root, "usr/lib/systemd/systemd"), nil, 0o755))
	for link, to := range map[string]string{
		"sbin": "usr/sbin", "lib": "usr/lib", "usr/sbin/init": "/lib/systemd/systemd",
		"usr/sbin/relative": "../lib/systemd/systemd", "above": "../../../sbin/init",
		"outside": "/bin/sh", "loop": "/loop",
	} {
		check.NoError(t, os.Symlink(to, filepath.Join(root, link)))
	}
	for _, path := range []string{"/sbin/init", "sbin/relative", "/above", "/sbin/../lib//systemd/./systemd"} {
		info, err := statInRoot(root, path)
		check.NoError(t, err)
		check.That(t, info.Name() == "systemd" && info.Mode().IsRegular(), "%s leads to %v", path, info)
	}
	for path, want := range map[string]error{
		"/outside": fs.ErrNotExist, "/none/../sbin/init": fs.ErrNotExist, "/loop": unix.ELOOP, "/sbin/init/x": unix.ENOTDIR,
	} {
		_, err := statInRoot(root, path)
		check.ErrorIs(t, err, want)
	}
}
