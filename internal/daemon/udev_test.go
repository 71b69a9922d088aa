package daemon

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/session"
)

// ublkMachine is a tree of files with ublk devices, each with one partition.
type ublkMachine struct {
	t    *testing.T
	root string
}

func (m ublkMachine) plug(name, diskseq string) {
	dir := filepath.Join(m.root, "sys/block", name)
	check.NoError(m.t, os.MkdirAll(filepath.Join(dir, name+"p1"), 0o755))
	for file, text := range map[string]string{"diskseq": diskseq + "\n", "uevent": "", name + "p1/uevent": ""} {
		check.NoError(m.t, os.WriteFile(filepath.Join(dir, file), []byte(text), 0o600))
	}
}

// wantEvent checks the last event of a device and of its partition since the last call.
func (m ublkMachine) wantEvent(name string, want uevent) {
	m.t.Helper()
	dir := sysfs.At(m.root, "sys/block", name)
	for _, file := range []string{"uevent", name + "p1/uevent"} {
		check.Equal(m.t, uevent(dir.Text(file)), want)
		check.NoError(m.t, dir.Write(file, ""))
	}
}

func (m ublkMachine) has(entry, property string) bool {
	return strings.Contains(sysfs.At(m.root, udevDir).Text(entry), property)
}

func TestUdevHearsOfNewDevicesAndOfChanges(t *testing.T) {
	m := ublkMachine{t, t.TempDir()}
	m.plug("ublkb0", "7")
	m.plug("ublkb1", "8")
	disk, clone := session.Info{WWID: "a"}, session.Info{WWID: "a", Number: 1}
	l := newLinks(m.root, zerolog.Nop())
	check.NoError(t, l.add(disk, "", "/dev/ublkb0", false, nil))
	m.wantEvent("ublkb0", ueventAdd)
	check.That(t, m.has("ublkb0.7", "SRPINIT_LINK=srp-a"), "udev does not know the link")

	check.ErrorHas(t, l.add(clone, "", "/dev/ublkb1", false, nil), "the same WWID")
	m.wantEvent("ublkb0", ueventChange)
	m.wantEvent("ublkb1", ueventAdd)
	check.That(t, !m.has("ublkb0.7", "LINK") && !m.has("ublkb1.8", "LINK"), "a clone has a link")
	check.That(t, !m.has("ublkb0.7", "DUPLICATE") && m.has("ublkb1.8", "DUPLICATE"), "the first is not preferred")

	// An event would make LVM activate what an administrator has deactivated, or udev read a disk that has no path.
	successor := newLinks(m.root, zerolog.Nop())
	check.ErrorHas(t, successor.add(clone, "", "/dev/ublkb1", true, []session.Info{disk}), "the same WWID")
	check.ErrorHas(t, successor.add(disk, "", "/dev/ublkb0", true, []session.Info{clone}), "the same WWID")
	m.wantEvent("ublkb0", "")
	m.wantEvent("ublkb1", "")

	check.NoError(t, successor.remove("a", "/dev/ublkb1"))
	check.DeepEqual(t, sysfs.At(m.root).List(udevDir, "*"), []string{"ublkb0.7"})
}

func TestATakeoverDescribesWhatAPredecessorHasNot(t *testing.T) {
	m := ublkMachine{t, t.TempDir()}
	l := newLinks(m.root, zerolog.Nop())
	check.NoError(t, l.symlink(linkOf("a"), nodeOf("ublkb0"))) // as the first release has left it
	m.plug("ublkb0", "7")
	check.NoError(t, l.add(session.Info{WWID: "a"}, "", "/dev/ublkb0", true, nil))
	m.wantEvent("ublkb0", ueventChange)
	check.That(t, m.has("ublkb0.7", "SRPINIT_LINK=srp-a"), "udev does not know the link")

	m.plug("ublkb1", "8") // the predecessor has died just after making it
	check.NoError(t, l.add(session.Info{WWID: "b"}, "", "/dev/ublkb1", true, nil))
	m.wantEvent("ublkb1", ueventAdd)
}

func TestADiskWithoutAWWIDIsDescribed(t *testing.T) {
	m := ublkMachine{t, t.TempDir()}
	m.plug("ublkb0", "7")
	err := newLinks(m.root, zerolog.Nop()).add(session.Info{Product: "x"}, "", "/dev/ublkb0", false, nil)
	check.ErrorHas(t, err, "no WWID")
	m.wantEvent("ublkb0", ueventAdd)
	check.That(t, m.has("ublkb0.7", "ID_MODEL=x"), "udev does not know the model")
}

func TestNoPropertiesOutliveTheirDevice(t *testing.T) {
	m := ublkMachine{t, t.TempDir()}
	m.plug("ublkb0", "7")
	m.plug("ublkb1", "8")
	old := newLinks(m.root, zerolog.Nop())
	check.NoError(t, old.add(session.Info{WWID: "a"}, "", "/dev/ublkb0", false, nil))
	check.NoError(t, old.add(session.Info{WWID: "b"}, "", "/dev/ublkb1", false, nil))
	m.plug("ublkb0", "9")
	newLinks(m.root, zerolog.Nop()).dropOrphan("a")
	check.DeepEqual(t, sysfs.At(m.root).List(udevDir, "*"), []string{"ublkb1.8"})
}

func TestPropertiesThatCannotBeReplacedGo(t *testing.T) {
	m := ublkMachine{t, t.TempDir()}
	m.plug("ublkb0", "7")
	entry := udevEntryOf(m.root, "/dev/ublkb0")
	check.NoError(t, entry.publish("old", ueventAdd))
	check.NoError(t, os.Symlink("/dev/full", entry.file+".new"))
	check.ErrorIs(t, entry.publish("new", ueventChange), syscall.ENOSPC)
	m.wantEvent("ublkb0", ueventChange)
	check.Equal(t, len(sysfs.At(m.root).List(udevDir, "*")), 0)
}
