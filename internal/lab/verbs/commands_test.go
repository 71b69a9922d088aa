//go:build lab

package verbs

import (
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestWithoutRoot(t *testing.T) { testWithoutRoot(t, infiniBand) }

func TestWithoutRootOnRoCE(t *testing.T) { testWithoutRoot(t, roce) }

func testWithoutRoot(t *testing.T, f fabric) {
	exits(t, 1, "client", string(nobody)+"test -r /dev/infiniband/umad0")
	t.Run("bench", func(t *testing.T) {
		begin(t)
		on(t, "target", "fallocate --punch-hole --length 1G "+lun0File)
		var result struct{ Operations int }
		nobody.decode(t, "bench --write --duration 1s "+f.onePath, &result)
		check.That(t, result.Operations > 0, "bench has done nothing")
		check.Equal(t, writer{t}.stored(), result.Operations*4096)
	})
	t.Run("doctor", func(t *testing.T) {
		begin(t)
		nobody.srpinit(t, 0, "doctor --login --frontend socket "+f.onePath, "admits initiator")
		wantVerbs(t, 0)
	})
	t.Run("up", func(t *testing.T) {
		begin(t)
		const file = " --config user.yaml"
		on(t, "client", "echo 'targets: [{name: t, address: \""+f.firstPort+"\", socket: "+userDir+"/up.sock}]' >user.yaml")
		nobody.srpinit(t, 0, "up"+file)
		nobody.srpinit(t, 0, "status --check"+file, lun0WWID, lun1WWID)
		check.Equal(t, on(t, "client", "nbdinfo --size 'nbd+unix:///1?socket="+userDir+"/up.sock'"), "268435456\n")
		nobody.srpinit(t, 0, "down"+file)
		wantVerbs(t, 0)
	})
	t.Run("library", func(t *testing.T) {
		begin(t)
		check.NoError(t, install("copy", withVerbs, "build", "./testdata/copy"))
		on(t, "client", "head -c 3M /dev/urandom >data")
		sum := on(t, "client", "md5sum <data")
		check.Equal(t, on(t, "client", string(nobody)+"copy "+f.fourPaths+" <data | md5sum"), sum)
		const stored = "dd if=/run/guest/lun1.img iflag=skip_bytes skip=12345 bs=3M count=1 status=none"
		check.Equal(t, on(t, "target", stored+" | md5sum"), sum)
	})
}

func TestUpDiscoversFourPathsAndMounts(t *testing.T) {
	begin(t)
	on(t, "target", "mkfs.ext4 -qF -b 4096 -E lazy_itable_init=0 /run/guest/lun1.img")
	const file = " --config root.yaml"
	on(t, "client", `printf '%s\n' 'targets: [{name: t, address: `+targetGUID+`, frontend: ublk, paths: 4}]' \
		'mounts: [{source: t/1, path: /mnt/a}]' >root.yaml`)
	root.srpinit(t, 0, "up"+file, "mounted")
	wantVerbs(t, 4)
	wantText(t, on(t, "client", "echo KEPT >/mnt/a/token; readlink -f $(findmnt -no SOURCE /mnt/a)"), "/dev/ublkb")
	root.srpinit(t, 0, "doctor"+file)
	root.srpinit(t, 0, "status --check"+file, "4 of 4 paths")
	check.Equal(t, root.health(t).reconnects(), 0)
	root.srpinit(t, 0, "down"+file, "unmounted", "logged out")
	wantVerbs(t, 0)
	wantText(t, on(t, "target", "e2fsck -fn /run/guest/lun1.img && debugfs -R 'cat token' /run/guest/lun1.img"), "KEPT")
}

// Only the client's first port is in the partition. In the default one, both ends are limited members.
func TestPartition(t *testing.T) {
	configure := func(text, pkey string) {
		on(t, "target", "printf '"+text+"' >partitions.conf; kill -HUP $(pidof opensm)")
		for _, guest := range []string{"client", "target"} {
			on(t, guest, "until grep -qx "+pkey+" /sys/class/infiniband/softib*/ports/1/pkeys/[01]; do sleep 0.1; done")
		}
	}
	t.Cleanup(func() { configure(`Default=0x7fff: ALL=full;\n`, "0xffff") })
	configure(`Default=0x7fff: ALL=limited, SELF=full;\nstorage=0x5: 0x505400fffe000003=full, 0x505400fffe000102=full;\n`,
		"0x8005")
	t.Run("inside", func(t *testing.T) { verify(t, nobody, socket+"--pkey 8005 --via softib0 "+highLine) })
	t.Run("outside", func(t *testing.T) {
		begin(t)
		const bench = "bench --duration 100ms --set login.attempts=1 "
		nobody.srpinit(t, 3, bench+"--pkey 8005 --via softib1 "+highLine, "8005")
		nobody.srpinit(t, 5, bench+"--via softib0 "+highLine)
	})
}
