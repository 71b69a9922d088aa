package labtest

import (
	"crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// Cache returns the directory that has the lab's kernel and its Debian root.
func Cache(t testing.TB) string { return strings.TrimSpace(Run(t, "srplab", "cache")) }

// Image builds an initramfs with the documented command, once for each set of options.
func Image(t testing.TB, options ...string) string {
	t.Helper()
	path := filepath.Join(Dir(), fmt.Sprintf("initramfs%x", strings.Join(options, "")))
	if _, err := os.Stat(path); err != nil {
		srplab, err := exec.LookPath("srplab")
		check.NoError(t, err)
		script := filepath.Join(srplab, "../../../packaging/initramfs")
		kernel := Cache(t) + "/kernel"
		release := strings.TrimSpace(Run(t, "ls", kernel+"/lib/modules"))
		// A first build compiles u-root, which may outlast Patience.
		build := exec.CommandContext(t.Context(), script,
			append(options, "-d", kernel, "-k", release, "-n", "-m", "virtio_net", path)...)
		build.Dir = Dir()
		out, err := build.CombinedOutput()
		check.That(t, err == nil, "build an image: %v\n%s", err, out)
	}
	return path
}

// MakeDisk turns the directory root into the first partition of root.img.
func MakeDisk(t testing.TB, mebibytes int) {
	t.Helper()
	Run(t, "sh", "-ec", fmt.Sprintf(
		`rm -f root.img; truncate -s %dM root.img; printf 'label: gpt\nstart=2048,size=%dM,name=root\n' | sfdisk -q root.img
		mkfs.ext4 -qF -d root -E offset=1048576,lazy_itable_init=0 root.img %[2]dM`, mebibytes+2, mebibytes))
}

// BusyboxRoot fills the directory root.
// Its init runs job, writes a token to a file, and powers off as busybox's own does.
func BusyboxRoot(t testing.TB, job string) (token string) {
	t.Helper()
	token = rand.Text()
	Run(t, "sh", "-ec", "rm -rf root; mkdir -p root/bin root/sbin root/dev root/proc root/sys root/run; "+
		"cp /bin/busybox srpinit root/bin; ln -s /bin/script root/sbin/init")
	script := fmt.Appendf(nil, `#!/bin/busybox sh
		echo REAL INIT >/dev/kmsg
		(set -e; %s
		echo %s >/token; echo JOB DONE)
		kill -TERM -1; mount -o remount,ro / && poweroff -f`, job, token)
	check.NoError(t, os.WriteFile(filepath.Join(Dir(), "root/bin/script"), script, 0o755))
	return token
}

// WantCleanRoot checks the first partition of a disk's file.
func WantCleanRoot(t *testing.T, file, token string) {
	t.Helper()
	partition := file + "?offset=1048576"
	Run(t, "e2fsck", "-fn", partition)
	check.That(t, !strings.Contains(Run(t, "dumpe2fs", "-h", partition), "needs_recovery"), "the journal was left open")
	WantText(t, Run(t, "debugfs", "-R", "cat token", partition), token)
}

// WantCleanLUN checks the first partition of LUN 0.
func WantCleanLUN(t *testing.T, mebibytes int, token string) {
	t.Helper()
	On(t, "target", fmt.Sprintf("head -c %dM /run/guest/lun0.img >%s/stored", mebibytes+2, Dir()))
	WantCleanRoot(t, "stored", token)
}

// Store replaces a LUN's data with that of a file in [Dir].
func Store(t testing.TB, lun int, image string) {
	t.Helper()
	On(t, "target", fmt.Sprintf(
		"f=/run/guest/lun%d.img; fallocate -p -l $(stat -c %%s $f) $f; "+
			"dd if=%s/%s of=$f bs=1M conv=sparse,notrunc status=none", lun, Dir(), image))
}

// SBFT is what iPXE's table says of a path to LUN 0. Each field is in hex digits.
type SBFT struct{ InitiatorID, TargetID, SGID, DGID, ServiceID string }

// Options writes the table as iPXE does, and returns the options that make QEMU offer it.
func (s SBFT) Options(t testing.TB) []string {
	t.Helper()
	body, err := hex.DecodeString(fmt.Sprintf("300038005800%028d%s%s%s%s%sffff%012d", 0, s.InitiatorID, s.TargetID, s.SGID,
		s.DGID, s.ServiceID, 0))
	check.NoError(t, err)
	table := append(binary.LittleEndian.AppendUint32([]byte("sBFT"), 136), "\x01\x00FENSYSiPXE\x00\x00\x00\x00"...)
	table = append(append(table, make([]byte, 12)...), body...)
	var sum byte
	for _, b := range table {
		sum += b
	}
	table[9] = -sum
	check.NoError(t, os.WriteFile(filepath.Join(Dir(), "sbft"), table, 0o644))
	return []string{"-acpitable", "file=sbft"}
}
