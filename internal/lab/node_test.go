//go:build lab

package lab

import (
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
)

// The third guest, which has no disk.
const (
	nodeIP   = "ip=192.0.2.4:::255.255.255.0:node:eth0:off "
	nodeRoot = " root=PARTLABEL=root rw"
)

var (
	cache         = labtest.Cache
	makeDisk      = labtest.MakeDisk
	busyboxRoot   = labtest.BusyboxRoot
	wantCleanRoot = labtest.WantCleanRoot
	wantCleanLUN  = labtest.WantCleanLUN
	store         = labtest.Store
)

// image adds a module that not every kernel has built in.
func image(t testing.TB, options ...string) string {
	t.Helper()
	return labtest.Image(t, append(options, "-m", "virtio_pci")...)
}

// targetCache is cache for the target, whose kernel cannot be selected.
func targetCache(t testing.TB) string {
	t.Helper()
	return strings.TrimSpace(run(t, "env", "-u", "SRPLAB_KERNEL", "srplab", "cache"))
}

func powerOn(t testing.TB, initramfs, cmdline string, qemu ...string) *labtest.Node {
	t.Helper()
	t.Cleanup(func() { dropSessions(t) })
	return labtest.PowerOn(t, initramfs, cmdline, qemu...)
}

// dropSessions has the target forget the guests that have powered off, as none logs out of its root.
func dropSessions(t testing.TB) {
	t.Helper()
	on(t, "target", "echo 0 >"+portGroup+"/enable; echo 1 >"+portGroup+"/enable")
}
