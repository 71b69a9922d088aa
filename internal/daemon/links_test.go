package daemon

import (
	"testing"

	"github.com/srpinit/srpinit/internal/check"
	"github.com/srpinit/srpinit/internal/sysfs"
)

func TestNoLinkOutlivesItsDevice(t *testing.T) {
	root := t.TempDir()
	want := func(names ...string) { t.Helper(); check.DeepEqual(t, sysfs.At(root).List(linkDir, "*"), names) }
	add := func(l *links, wwid, device string) {
		_, err := l.add(wwid, device)
		check.NoError(t, err)
	}
	old, successor := &links{root: root, made: map[string]bool{}}, &links{root: root, made: map[string]bool{}}
	add(old, "a", "/dev/ublkb0")
	add(old, "b", "/dev/ublkb1")
	add(successor, "c", "/dev/ublkb0")
	want("srp-b", "srp-c")
	successor.dropOrphan("b")
	successor.dropOrphan("c")
	want("srp-c")
	check.NoError(t, successor.remove(linkOf("c")))
	want()
}
