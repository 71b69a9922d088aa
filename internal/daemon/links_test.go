package daemon

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/session"
)

func TestNoLinkOutlivesItsDevice(t *testing.T) {
	root := t.TempDir()
	want := func(names ...string) {
		t.Helper()
		check.DeepEqual(t, sysfs.At(root).List(linkDir, "*"), names)
	}
	add := func(l *links, wwid, device string) {
		check.NoError(t, l.add(session.Info{WWID: wwid}, device, false))
	}
	old, successor := newLinks(root), newLinks(root)
	add(old, "a", "/dev/ublkb0")
	add(old, "b", "/dev/ublkb1")
	add(successor, "c", "/dev/ublkb0")
	want("srp-b", "srp-c")
	successor.dropOrphan("b")
	successor.dropOrphan("c")
	want("srp-c")
	check.NoError(t, successor.remove("c", "/dev/ublkb0"))
	want()
}

func TestTwoDisksWithOneWWIDHaveNoLink(t *testing.T) {
	first := session.Info{WWID: "a", Number: 2, Size: 64}
	for _, clone := range []session.Info{{WWID: "a", Number: 3, Size: 64}, {WWID: "a", Number: 2, Size: 128}} {
		l := newLinks(t.TempDir())
		check.NoError(t, l.add(first, "/dev/nbd0", false))
		check.ErrorHas(t, l.add(clone, "/dev/nbd1", false), "nbd0 is another disk with the same WWID")
		check.NoError(t, l.remove("a", "/dev/nbd1"))
		check.Equal(t, l.of("a", "/dev/nbd0"), "")
		check.Equal(t, len(sysfs.At(l.root).List(linkDir, "*")), 0)
	}
}

func TestALinkKeepsItsDeviceInATakeover(t *testing.T) {
	root, disk := t.TempDir(), session.Info{WWID: "a"}
	check.NoError(t, newLinks(root).add(disk, "/dev/nbd1", false))
	check.NoError(t, os.WriteFile(filepath.Join(root, "dev/nbd1"), nil, 0o600))
	successor := newLinks(root)
	check.ErrorHas(t, successor.add(disk, "/dev/nbd0", true), "another session's device has")
	check.NoError(t, successor.add(disk, "/dev/nbd1", true))
	check.Equal(t, successor.of("a", "/dev/nbd1"), linkOf("a"))
}
