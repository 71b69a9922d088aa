//go:build lab

package lab

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/srpinit/srpinit"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// mapLUN shows a device of the target on one port, until the test ends.
func mapLUN(t *testing.T, port, lun int, device string) {
	t.Helper()
	tools := lunTools + "cd " + portDirs[port] + "; "
	on(t, "target", fmt.Sprintf("%smap %d %s", tools, lun, device))
	t.Cleanup(func() { on(t, "target", fmt.Sprintf("%sunmap %d", tools, lun)) })
}

// makeClones makes devices in the target that all have one WWID.
func makeClones(t *testing.T, mebibytes map[string]int) {
	t.Helper()
	for name, size := range mebibytes {
		on(t, "target", fmt.Sprintf("%smk %s %d 5b1ab0c1", lunTools, name, size))
		t.Cleanup(func() { on(t, "target", fmt.Sprintf("%srmdir $core/%s; rm /run/guest/%[2]s.img", lunTools, name)) })
	}
}

// fill writes random data to a device, in requests that any path may take, and finds all of it in one backing file.
func fill(t *testing.T, device, file string) {
	t.Helper()
	writeShared(t, "image", random(1<<20))
	on(t, "client", fmt.Sprintf("dd if=%s/image of=%s bs=64k oflag=direct conv=fsync", shared, device))
	on(t, "target", fmt.Sprintf("cmp -n 1M %s/image /run/guest/%s.img", shared, file))
}

func TestClonesOfEqualSizeStayApart(t *testing.T) {
	for name, clonePort := range map[string]int{"on one port": 0, "each on its own port": 1} {
		t.Run(name, func(t *testing.T) {
			makeClones(t, map[string]int{"origin": 16, "clone": 16})
			mapLUN(t, 0, 2, "origin")
			mapLUN(t, clonePort, 3, "clone")
			d := driver("ublk").login(t, bothPorts+" --lun 2 --lun 3")
			check.That(t, len(d.LUNs) == 2 && d.LUNs[0].WWID == d.LUNs[1].WWID, "got %+v", d.LUNs)
			fill(t, d.LUNs[0].Device, "origin")
			fill(t, d.LUNs[1].Device, "clone")
		})
	}
}

func TestALargerCloneFailsItsPathAndNotTheDisk(t *testing.T) {
	makeClones(t, map[string]int{"origin": 16, "clone": 32})
	mapLUN(t, 0, 2, "origin")
	mapLUN(t, 1, 2, "clone")
	d := driver("ublk").login(t, bothPorts+" --lun 2")
	fill(t, d.LUNs[0].Device, "origin")
	check.Equal(t, on(t, "target", "stat -c %b /run/guest/clone.img"), "0\n")
	wantCheck(t, 1, "changed")
}

// mapShiftedDisk makes LUN 2 a disk whose physical blocks have 4 KiB and start at its eighth sector.
// Linux's target reports such limits only for a block device.
func mapShiftedDisk(t *testing.T) {
	t.Helper()
	const device = "/sys/kernel/config/target/core/iblock_0/shifted"
	modprobe := "modprobe -d " + strings.TrimSpace(run(t, "srplab", "cache")) + "/kernel "
	on(t, "target", fmt.Sprintf(`modprobe sd_mod; %s target_core_iblock
		%[1]s scsi_debug dev_size_mb=16 physblk_exp=3 lowest_aligned=7 opt_blks=512 delay=0
		until blockdev --getsize64 /dev/sda 2>/dev/null | grep -qx 16777216; do sleep 0.1; done
		mkdir -p %s; cd %[2]s; echo udev_path=/dev/sda >control; echo 1 >enable
		echo 5b1ab0d1-0000-0000-0000-000000000000 >wwn/vpd_unit_serial`, modprobe, device))
	t.Cleanup(func() {
		on(t, "target", fmt.Sprintf("rmdir %s $(dirname %[1]s); until rmmod scsi_debug; do sleep 0.1; done", device))
	})
	mapLUN(t, 0, 2, "../iblock_0/shifted")
}

func TestDisksAreDescribedAsLinuxDoes(t *testing.T) {
	mapShiftedDisk(t)
	client, err := srpinit.Open(t.Context(), []string{openTarget}, srpinit.Config{})
	check.NoError(t, err)
	disks, err := client.Disks(t.Context())
	check.NoError(t, errors.Join(err, client.Close()))
	check.Equal(t, disks[2].Alignment(), 3584) // ublk cannot state it

	limits := func(device string) string {
		return on(t, "client", "echo $(blockdev --getsize64 --getss --getpbsz --getiomin --getioopt "+device+")")
	}
	var wwids, ours []string
	for _, lun := range driver("ublk").login(t, openTarget).LUNs {
		wwids, ours = append(wwids, lun.WWID+"\n"), append(ours, limits(lun.Device))
	}
	inClient(t, 0, "logout --all")
	check.Equal(t, ours[2], "16777216 512 4096 4096 262144\n")

	on(t, "client", "while grep -qs srpinit /proc/[0-9]*/comm; do sleep 0.2; done") // it has the UDP port
	startKernelRDMA(t)
	theirs := loginDevices(t, openTarget+" --frontend kernel").LUNs
	check.Equal(t, len(theirs), len(ours))
	for i, lun := range theirs {
		check.Equal(t, wwids[i], on(t, "client", "cat "+sysBlock(lun.Device)+"/device/wwid"))
		check.Equal(t, ours[i], limits(lun.Device))
		check.Equal(t, fmt.Sprintln(disks[i].Alignment()), on(t, "client", "blockdev --getalignoff "+lun.Device))
	}
}

func TestZeroesAreNotSent(t *testing.T) {
	onEachDriver(t, func(t *testing.T, driver driver) {
		device := driver.login(t, bothPorts+" --lun 1").LUNs[0].Device
		data := random(3 << 20)
		writeShared(t, "image", data)
		on(t, "target", "dd if="+shared+"/image of=/run/guest/lun1.img bs=1M conv=notrunc")
		seen := filter(t, opcode+"{ 0, 4 } @th,416,8 0x93 counter", "udp dport 4791 meta length > 2000 counter")
		on(t, "client", "blkdiscard -f -z -o 1M -l 1M "+device)
		writeSames, large := seen()[2], seen()[3]
		check.That(t, writeSames > 0 && large < 32, "counted %d WRITE SAME and %d large packets", writeSames, large)
		clear(data[1<<20 : 2<<20])
		wantStored(t, 1, 0, data)
	})
}
