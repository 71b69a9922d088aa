//go:build lab

package lab

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/check"
)

const secondPort = "203.0.113.2:5555"

// devices is a session of the resident service in the client.
type devices struct {
	clientSession
	t *testing.T
}

func loginNBD(t *testing.T, args string) devices {
	t.Helper()
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(on(t, "client", "tail -n 20 /run/srpinit/daemon.log; dmesg | tail"))
		}
		on(t, "client", "umount /mnt 2>/dev/null || true; "+clientProgram+" logout --all --force")
	})
	return devices{clientLogin(t, args), t}
}

func (d devices) status() clientSession {
	d.t.Helper()
	var result struct{ Sessions []clientSession }
	check.NoError(d.t, json.Unmarshal([]byte(inClient(d.t, 0, "status --json")), &result))
	return result.Sessions[0]
}

// startFio starts fioJob on a LUN, and returns once it is writing. The result waits
// for its end, and checks that it had no error and that the backing file has its blocks.
func (d devices) startFio(lun, mebibytes int, extra string) (finish func()) {
	t, job := d.t, fioJob(fmt.Sprintf("%dm", mebibytes))
	t.Helper()
	stat := "/sys/block/" + filepath.Base(d.LUNs[lun].Device) + "/stat"
	on(t, "client", fmt.Sprintf(`rm -f /tmp/fio.*; writes() { awk '{print $5}' %s; }; before=$(writes)
		(set +e; fio %s %s --filename=%s --direct=1 --ioengine=libaio >/tmp/fio.out 2>&1; echo exit $? >/tmp/fio.end) >/dev/null 2>&1 &
		until [ $(writes) -gt $((before + 8)) -o -e /tmp/fio.end ]; do sleep 0.05; done`, stat, strings.Join(job, " "), extra, d.LUNs[lun].Device))
	return func() {
		t.Helper()
		wantText(t, on(t, "client", "until [ -s /tmp/fio.end ]; do sleep 0.1; done; cat /tmp/fio.out /tmp/fio.end"), "err= 0", "READ:", "WRITE:", "exit 0")
		verifyStored(t, job, lun, mebibytes)
	}
}

func (d devices) wantBusy() {
	d.t.Helper()
	on(d.t, "client", "test ! -e /tmp/fio.end")
}

func TestSmokeFileSystem(t *testing.T) {
	d := loginNBD(t, openTarget)
	link := "/dev/disk/by-id/srp-" + d.LUNs[1].WWID
	check.Equal(t, on(t, "client", fmt.Sprintf("realpath %s; cd /sys/block/%s/queue; cat logical_block_size fua write_cache", link, filepath.Base(d.LUNs[1].Device))),
		d.LUNs[1].Device+"\n4096\n1\nwrite back\n")
	data := random(8 << 20)
	writeShared(t, "image", data)
	on(t, "client", fmt.Sprintf(`blkdiscard -f %s; mkfs.ext4 -qF %[1]s 48M; mount %[1]s /mnt; cp %s/image /mnt/file
		! head -c 48M /dev/zero >/mnt/filler`, link, shared))
	inClient(t, 6, "logout --all", "is mounted or held")
	inClient(t, 0, "list 192.0.2.2", targetGUID)
	on(t, "client", "umount /mnt")
	inClient(t, 0, "logout "+link, "Logged out")
	check.Equal(t, on(t, "client", "find /dev/disk/by-id /run/srpinit/sessions /sys/block/nbd*/backend ! -type d 2>/dev/null || true"), "")

	on(t, "target", "head -c 48M /run/guest/lun1.img >"+shared+"/stored")
	run(t, "e2fsck", "-fn", "stored")
	run(t, "sh", "-c", "debugfs -R 'cat file' stored 2>/dev/null | cmp - image")
}

func TestPartitionsAndReadOnly(t *testing.T) {
	d := loginNBD(t, openTarget+" --lun 0")
	on(t, "client", fmt.Sprintf(`printf 'label: gpt\n,16M\n' | sfdisk -q --wipe always %s; mkfs.ext4 -qF %[1]sp1; mount %[1]sp1 /mnt`, d.LUNs[0].Device))
	inClient(t, 6, "logout "+d.LUNs[0].Device+"p1", "is mounted or held")
	on(t, "client", "umount /mnt")
	inClient(t, 0, "logout --all")

	d = loginNBD(t, openTarget+" --lun 0 --read-only")
	on(t, "client", fmt.Sprintf("mount -o ro %sp1 /mnt; umount /mnt; if dd if=/dev/zero of=%[1]s count=1 oflag=direct; then exit 1; fi", d.LUNs[0].Device))
	check.Equal(t, len(clientLogin(t, openTarget).LUNs), 2)
	inClient(t, 0, "logout --all")
	on(t, "target", "dd if=/dev/zero of=/run/guest/lun0.img bs=1M count=1 conv=notrunc; fallocate -p -o 1023M -l 1M /run/guest/lun0.img")

	on(t, "target", `cd `+portGroup+`/acls/192.0.2.12; echo 1 >lun_1/write_protect`)
	defer on(t, "target", `cd `+portGroup+`/acls/192.0.2.12; echo 0 >lun_1/write_protect`)
	d = loginNBD(t, "192.0.2.12:5555")
	check.Equal(t, on(t, "client", fmt.Sprintf("blockdev --getro %s %s", d.LUNs[0].Device, d.LUNs[1].Device)), "0\n1\n")
}

// lunTools are shell functions for the target: mk NAME MIB SERIAL, map LUN NAME and unmap LUN.
const lunTools = `core=/sys/kernel/config/target/core/fileio_0; cd ` + portGroup + `
	mk() { mkdir $core/$1; echo fd_dev_name=/run/guest/$1.img,fd_dev_size=$(($2 << 20)),fd_buffered_io=1 >$core/$1/control
		echo 1 >$core/$1/enable; echo $3-0000-0000-0000-000000000000 >$core/$1/wwn/vpd_unit_serial; }
	map() { mkdir lun/lun_$1; ln -s $core/$2 lun/lun_$1/disk; for a in acls/*; do mkdir $a/lun_$1; ln -s $PWD/lun/lun_$1 $a/lun_$1/lun; done; }
	unmap() { rm acls/*/lun_$1/lun; rmdir acls/*/lun_$1; rm lun/lun_$1/disk; rmdir lun/lun_$1; }
	`

func TestRescan(t *testing.T) {
	for _, frontend := range []string{"nbd", "kernel"} {
		t.Run(frontend, func(t *testing.T) {
			if frontend == "kernel" {
				startKernelRDMA(t)
			}
			d := loginNBD(t, openTarget+" --frontend "+frontend)
			on(t, "target", lunTools+"mk third 16 5b1ab002; map 2 third")
			inClient(t, 0, "rescan", "2    16 MiB")
			third := d.status().LUNs[2].Device
			on(t, "client", fmt.Sprintf("mkfs.ext4 -qF %s; mount %[1]s /mnt", third))

			on(t, "target", lunTools+"echo fd_dev_size=$((32 << 20)) >$core/third/control")
			inClient(t, 0, "rescan "+third, "2    32 MiB")
			data := random(4096)
			writeShared(t, "image", data)
			on(t, "client", fmt.Sprintf("dd if=%s/image of=%s bs=4k seek=8191 oflag=direct; sync -f /mnt", shared, third))
			on(t, "target", "tail -c 4096 /run/guest/third.img | cmp - "+shared+"/image")

			on(t, "target", lunTools+"unmap 2; rmdir $core/third; rm /run/guest/third.img")
			inClient(t, 6, "rescan", "is mounted or held")
			on(t, "client", "umount /mnt")
			inClient(t, 0, "rescan")
			check.Equal(t, len(d.status().LUNs), 2)
		})
	}
}

func TestAnotherDiskIsRefused(t *testing.T) {
	for name, swap := range map[string]string{
		"after a reconnect":      "echo 0 >enable; unmap 0; map 0 other; echo 1 >enable",
		"after a unit attention": "unmap 0; map 0 other; map 5 third; unmap 5",
	} {
		t.Run(name, func(t *testing.T) {
			d := loginNBD(t, openTarget+" --set recovery.keepalive=1h")
			on(t, "target", lunTools+"mk other 1024 5b1ab0ff; mk third 1 5b1ab002; "+swap)
			defer on(t, "target", lunTools+"unmap 0; map 0 disk0; rmdir $core/{other,third}; rm /run/guest/{other,third}.img")
			// Linux tells another LUN of the change, so that one is read first.
			on(t, "client", fmt.Sprintf("dd if=%s of=/dev/null bs=4k count=1 iflag=direct; if dd if=/dev/urandom of=%s count=1 oflag=direct; then exit 1; fi",
				d.LUNs[1].Device, d.LUNs[0].Device))
			check.Equal(t, on(t, "target", "stat -c %b /run/guest/other.img"), "0\n")
			inClient(t, 1, "status --check", "LUN 0 fails all I/O: the disk behind the LUN has changed")
			check.Equal(t, d.status().Reconnects > 0, name == "after a reconnect")
		})
	}
}
