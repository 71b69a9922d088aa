//go:build lab

package fabric

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// Every link that udev and multipath make for a disk, a path or a partition leads to the map, or to its partition.
func TestSourcesAgreeWithUdev(t *testing.T) {
	begin(t)
	// udev would keep the links of an earlier file system.
	on(t, "target", "dd if=/dev/zero of=/run/guest/lun1.img bs=1M count=2 conv=notrunc status=none")
	startMultipathd(t, "defaults {\n user_friendly_names yes\n find_multipaths yes\n}")
	targets, _, _ := strings.Cut(oneMount, "mounts:")
	srpinit(t, 0, "up"+configure(t, targets))
	whole := strings.TrimSpace(on(t, "client", "link=/dev/disk/by-id/dm-uuid-mpath-3"+strings.TrimPrefix(lun1WWID, "naa.")+
		"; until [ -e $link ]; do sleep 0.2; done; realpath $link"))
	part := strings.TrimSpace(on(t, "client", udevadm+`settle
		printf 'label: gpt\nsize=32M,name="a part"\n' | sfdisk -q --no-tell-kernel `+whole+`
		map=/dev/mapper/$(cat /sys/block/$(basename `+whole+`)/dm/name)
		`+udevadm+`settle; kpartx -as -p -part $map; `+udevadm+`settle
		mkfs.ext4 -qF -L 'my data' $map-part1; `+udevadm+`trigger --settle $map-part1 $map; realpath $map-part1`))
	t.Cleanup(func() { on(t, "client", "umount -q /mnt/a || true; wipefs -qaf "+whole+"; sync "+whole) })

	file, want := "mounts:\n", map[string]string{}
	for line := range strings.Lines(on(t, "client", `for link in /dev/mapper/* /dev/disk/*/*; do
		device=$(realpath "$link"); name=$(basename $device)
		if [ $device = `+whole+` -o -e /sys/block/$(basename `+whole+`)/slaves/$name ]; then echo "`+whole+` $link"; fi
		if [ $device = `+part+` ]; then echo "$device $link"; fi; done`)) {
		device, link, _ := strings.Cut(strings.TrimSpace(line), " ")
		path := fmt.Sprint("/mnt/", len(want))
		want[path] = device
		file += fmt.Sprintf("- {source: '%s', path: %s}\n", link, path)
	}
	t.Log(file)
	wantText(t, file, "by-id/scsi-3", "by-id/wwn-0x", "dm-uuid-mpath-", "dm-uuid-part1-mpath-", "dm-name-mpath",
		"/dev/mapper/mpath", `by-label/my\x20data`, "by-uuid/", "by-partuuid/", "by-partlabel/")
	var plan struct {
		Steps []struct {
			Name, Source string
			Devices      []string
		}
	}
	out := srpinit(t, 0, "up --dry-run --json"+configure(t, targets+file)+" 2>/dev/null")
	check.NoError(t, json.Unmarshal([]byte(out), &plan))
	for _, step := range plan.Steps {
		if device, isMount := want[step.Name]; isMount && step.Source != "" {
			check.DeepEqual(t, append(step.Devices, step.Source), []string{device, step.Source})
			delete(want, step.Name)
		}
	}
	check.That(t, len(want) == 0, "the plan lacks %v:\n%s", want, out)

	name := strings.TrimSpace(on(t, "client", "ls /dev/mapper/*-part1"))
	config := configure(t, targets+"mounts: [{source: "+name+", path: /mnt/a}]")
	srpinit(t, 0, "up"+config)
	check.Equal(t, mountedOn(t, "/mnt/a"), part)
	srpinit(t, 0, "status --check"+config)
}
