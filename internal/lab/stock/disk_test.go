//go:build lab

package stock

import (
	"fmt"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// The names on the root's disk.
const (
	rootUUID = "5b1ab000-0000-4000-8000-00000000000f"
	luksUUID = "5b1ab000-0000-4000-8000-00000000000c"
	// rootVolume is the logical volume inside the LUKS container.
	rootVolume = "node/root"
	// passphrase opens that container. A key file has it without a newline.
	passphrase = "open sesame"
)

// keepFileSystem turns the system into an ext4 file system, for a layout to store.
func (s system) keepFileSystem() {
	s.t.Helper()
	const spare = 80 // MiB
	outside(s.t, "sh", "-ec", fmt.Sprintf(`size=$(($(du -sm "$0" | cut -f1) + %d))
		mkfs.ext4 -q -b 4096 -U %s -d "$0" -E lazy_itable_init=0 "$1/root.ext4" ${size}M`, spare, rootUUID), s.root, s.kept)
}

// layout is a way to put the file system in the first partition of LUN 0. Its scripts run in the target.
type layout struct {
	// format prepares the partition, and open makes it readable. Either leaves the file system's place in $file and
	// $offset, which counts MiB. close undoes both.
	format, open, close string
}

const (
	lun0 = "/run/guest/lun0.img"
	// unlock has the target's device mapper work without udev.
	unlock = "export DM_DISABLE_UDEV=1; mkdir -p /run/cryptsetup /run/lock; printf '" + passphrase + "' >/tmp/key\n" +
		"modprobe -d $cache/kernel -a loop aesni_intel xts dm_crypt\n" +
		"loop=$(losetup --find --show --offset 1M --sizelimit 1000M " + lun0 + "); file=/dev/mapper/stock offset=1\n"
	openLUKS = "cryptsetup open --key-file /tmp/key $loop stock\n"
)

var (
	plain     = layout{format: "file=" + lun0 + " offset=1", open: "file=" + lun0 + " offset=1"}
	lvmOnLUKS = layout{
		format: unlock + "cryptsetup luksFormat -q --uuid " + luksUUID +
			" --pbkdf pbkdf2 --pbkdf-force-iterations 1000 --luks2-keyslots-size 1M $loop /tmp/key\n" + openLUKS +
			`export LVM_SYSTEM_DIR=/tmp/lvm; mkdir -p /tmp/lvm; echo 'devices { dir="/dev" }' >/tmp/lvm/lvm.conf
			vgcreate -q -An --devices $file --dataalignment 1m node $file
			lvcreate -q -An --devices $file -an -Zn -l 100%FREE -n root node`,
		open:  unlock + openLUKS,
		close: "cryptsetup close stock; losetup --detach $loop",
	}
)

func (l layout) onTarget(t *testing.T, first, then string) string {
	t.Helper()
	return labtest.On(t, "target", strings.Join([]string{"cache=" + labtest.Cache(t), first, then, l.close}, "\n"))
}

// store replaces LUN 0 with a disk that holds the kept file system.
func (l layout) store(t *testing.T) {
	t.Helper()
	labtest.Run(t, "sh", "-ec", `rm -f table.img; truncate -s 1G table.img
		printf 'label: gpt\nstart=2048,size=1000M,name=root\n' | sfdisk -q table.img`)
	labtest.On(t, "target", fmt.Sprintf(`fallocate -p -l 1G %[1]s; for at in 0 1023; do
		dd if=%[2]s/table.img of=%[1]s bs=1M skip=$at seek=$at count=1 conv=notrunc status=none; done`, lun0, labtest.Dir()))
	l.onTarget(t, l.format, "dd if="+labtest.Dir()+"/root.ext4 of=$file bs=1M seek=$offset conv=notrunc,fsync status=none")
}

// wantClean checks that the file system in the target's backing file was unmounted, and has the job's token.
// It then removes the token, for the next boot.
func (l layout) wantClean(t *testing.T) {
	t.Helper()
	wantCleanReport(t, l.onTarget(t, l.open, "fs=$file?offset=$((offset << 20))\n"+inspect))
}

// inspect reports on the file system $fs, for [wantCleanReport].
const inspect = "e2fsck -fn $fs; dumpe2fs -h $fs; debugfs -R 'cat token' $fs; debugfs -w -R 'rm token' $fs"

func wantCleanReport(t *testing.T, out string) {
	t.Helper()
	check.That(t, !strings.Contains(out, "needs_recovery"), "the journal was left open:\n%s", out)
	labtest.WantText(t, out, token)
}
