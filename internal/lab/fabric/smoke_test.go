//go:build lab

package fabric

import (
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestSmokeInfiniBand(t *testing.T) {
	begin(t)
	ours := srpinit(t, 0, "list -c --via softib0")
	theirs := on(t, "client", "ibsrpdm -c -d /dev/infiniband/umad0")
	check.DeepEqual(t, slices.Sorted(strings.Lines(ours)), slices.Sorted(strings.Lines(theirs)))

	disk := sessions(t, "login "+onePath)[0].LUNs[1]
	check.Equal(t, disk.WWID, lun1WWID)
	written := on(t, "client", "head -c 1M /dev/urandom | tee "+disk.Device+" | sha256sum")
	srpinit(t, 0, "logout --all")
	check.Equal(t, on(t, "target", "head -c 1M /run/guest/lun1.img | sha256sum"), written)
	check.Equal(t, on(t, "client", "ls /sys/class/scsi_host"), "")
}
