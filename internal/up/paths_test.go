package up

import (
	"fmt"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// clone gives the disks of the first two sessions one WWID.
func (n *node) clone() {
	for host := range 2 {
		unit := fmt.Sprintf("sys/class/scsi_host/host%d/device/target%[1]d:0:0/%[1]d:0:0:1", host)
		check.NoError(n.t, n.Put(unit, "wwid naa.6001"))
	}
}

func TestNoMapIsAskedOverUnrelatedTargets(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		const rules = "allow: [{ioc_guid: a00}, {ioc_guid: b00}]\nmultipath: required\n"
		n.up(rules)
		n.clone()
		_, err := n.try(n.machine(rules + "mounts: [{source: WWID=naa.6001, path: " + t.TempDir() + "}]"))
		check.ErrorIs(t, err, errUnvouched)
	}, first, second, third)
}

func TestMapOverTwoMountedTargetsIsRefused(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		const targets = "targets: [{name: a, address: 0000000000000a00}, {name: b, address: 0000000000000b00}]\n"
		n.up("targets: [{name: a, address: 0000000000000a00}]\n") // so that a has sda
		n.up(targets)
		n.clone()
		check.NoError(t, n.Put("sys/class/block",
			"sda/holders/dm-0", "sdb/holders/dm-0", "dm-0/dm/uuid mpath-36001", "dm-0/size 2048", "dm-0/dm/suspended 0"))
		for _, sources := range [][2]string{{"a/1", "b/1"}, {"/dev/sda", "/dev/sdb"}, {"a/1", "/dev/sdb"}} {
			mounts := fmt.Sprintf("mounts: [{source: %s, path: %s}, {source: %s, path: %s}]",
				sources[0], t.TempDir(), sources[1], t.TempDir())
			_, err := n.try(n.machine(targets + mounts))
			check.ErrorHas(t, err, "the map /dev/dm-0 joins a/1 and b/1")
		}
	}, first, second, third)
}
