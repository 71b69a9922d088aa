package daemon

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/rundir"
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
		check.NoError(t, l.add(session.Info{WWID: wwid}, "", device, false, nil))
	}
	old, successor := newLinks(root, zerolog.Nop()), newLinks(root, zerolog.Nop())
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

func TestALinkToNothingGoesBeforeANewDeviceCanTakeItsName(t *testing.T) {
	root := t.TempDir()
	old := newLinks(root, zerolog.Nop())
	check.NoError(t, old.add(session.Info{WWID: "gone"}, "", "/dev/ublkb0", false, nil))
	check.NoError(t, old.add(session.Info{WWID: "there"}, "", "/dev/ublkb1", false, nil))
	check.NoError(t, os.WriteFile(filepath.Join(root, "dev/ublkb1"), nil, 0o600))
	newLinks(root, zerolog.Nop()).survey()
	check.DeepEqual(t, sysfs.At(root).List(linkDir, "*"), []string{"srp-there"})
}

func TestASurveyLeavesAnAdministratorsLink(t *testing.T) {
	root := t.TempDir()
	check.NoError(t, os.MkdirAll(filepath.Join(root, linkDir), 0o700))
	check.NoError(t, os.Symlink("/dev/sdb", filepath.Join(root, linkOf("own"))))
	newLinks(root, zerolog.Nop()).survey()
	check.DeepEqual(t, sysfs.At(root).List(linkDir, "*"), []string{"srp-own"})
}

func TestTwoDisksWithOneWWIDHaveNoLink(t *testing.T) {
	first := session.Info{WWID: "a", Number: 2, Size: 64}
	for _, clone := range []session.Info{{WWID: "a", Number: 3, Size: 64}, {WWID: "a", Number: 2, Size: 128}} {
		l := newLinks(t.TempDir(), zerolog.Nop())
		check.NoError(t, l.add(first, "", "/dev/nbd0", false, nil))
		check.ErrorHas(t, l.add(clone, "", "/dev/nbd1", false, nil), "nbd0 is another disk with the same WWID")
		check.NoError(t, l.remove("a", "/dev/nbd1"))
		check.Equal(t, l.of("a", "/dev/nbd0"), "")
		check.Equal(t, len(sysfs.At(l.root).List(linkDir, "*")), 0)
	}
}

func TestALinkKeepsItsDeviceInATakeover(t *testing.T) {
	root, disk := t.TempDir(), session.Info{WWID: "a"}
	check.NoError(t, newLinks(root, zerolog.Nop()).add(disk, "", "/dev/nbd1", false, nil))
	check.NoError(t, os.WriteFile(filepath.Join(root, "dev/nbd1"), nil, 0o600))
	successor := newLinks(root, zerolog.Nop())
	check.ErrorHas(t, successor.add(disk, "", "/dev/nbd0", true, nil), "another session's device has")
	check.NoError(t, successor.add(disk, "", "/dev/nbd1", true, nil))
	check.Equal(t, successor.of("a", "/dev/nbd1"), linkOf("a"))
}

func TestADiskWhoseCloneHasNoDeviceYetGetsNoLink(t *testing.T) {
	l := newLinks(t.TempDir(), zerolog.Nop())
	err := l.add(session.Info{WWID: "a"}, "", "/dev/nbd0", false, []session.Info{{WWID: "b"}, {WWID: "a", Number: 3}})
	check.ErrorHas(t, err, "LUN 3 is another disk with the same WWID")
	check.Equal(t, len(sysfs.At(l.root).List(linkDir, "*")), 0)
}

func TestOtherRecordedDisksHaveBlockDevices(t *testing.T) {
	m := &managedSession{dir: rundir.Dir(t.TempDir()), record: api.Record{Name: "ublk"}}
	check.NoError(t, m.dir.Create())
	for _, frontend := range []string{"nbd", "socket", "ublk"} {
		r := api.Record{
			Version: api.RecordVersion, Name: frontend, Frontend: frontend, Nexus: &api.Nexus{Paths: make([]api.Path, 1)},
		}
		for lun := range uint64(2) {
			r.Disks = append(r.Disks, api.DiskRecord{Number: lun, WWID: frontend, Size: 512, BlockSize: 512, MaxTransfer: 512})
		}
		check.NoError(t, m.dir.Save(&r))
	}
	var got []string
	records, err := m.dir.Records()
	check.NoError(t, err)
	for _, d := range m.otherRecordedDisks(records, 1) {
		got = append(got, fmt.Sprint(d.WWID, d.Number))
	}
	check.DeepEqual(t, got, []string{"nbd0", "nbd1", "ublk0"})
}

func TestADiskHasTheLinksOfBothItsWWIDs(t *testing.T) {
	const former, linux = "eui.0123456789abcdef", "naa.5000000000000001"
	m := ublkMachine{t, t.TempDir()}
	want := func(names ...string) {
		t.Helper()
		check.DeepEqual(t, sysfs.At(m.root).List(linkDir, "*"), names)
	}
	m.plug("ublkb0", "7")
	disk := session.Info{WWID: linux}
	check.NoError(t, newLinks(m.root, zerolog.Nop()).add(disk, former, "/dev/ublkb0", false, nil))
	m.wantEvent("ublkb0", ueventAdd)
	want("srp-"+former, "srp-"+linux)
	check.Equal(t, udevEntryOf(m.root, "ublkb0").read(), udevProperties(session.Info{WWID: former}, true, false)+
		"SRPINIT_SECOND_LINK=srp-naa.5000000000000001\nSRPINIT_SECOND_SCSI_LINK=scsi-35000000000000001\n"+
		"SRPINIT_SECOND_WWN_LINK=wwn-0x5000000000000001\n")

	successor := newLinks(m.root, zerolog.Nop())
	check.NoError(t, successor.add(disk, former, "/dev/ublkb0", true, nil))
	m.wantEvent("ublkb0", "")
	want("srp-"+former, "srp-"+linux)

	// Only the name that another disk has too loses its link.
	m.plug("ublkb1", "8")
	err := successor.add(session.Info{WWID: linux, Number: 1}, "other", "/dev/ublkb1", false, nil)
	check.ErrorHas(t, err, "the same WWID")
	want("srp-other", "srp-"+former)
	check.That(t, m.has("ublkb0.7", "SRPINIT_LINK") && !m.has("ublkb0.7", "SECOND"), "udev keeps the wrong links")

	check.NoError(t, successor.remove(linux, "/dev/ublkb0"))
	check.NoError(t, successor.remove(linux, "/dev/ublkb1"))
	want()
}

func TestASurveyFindsALinkThatAnotherDaemonHasLeft(t *testing.T) {
	root := t.TempDir()
	l, other := newLinks(root, zerolog.Nop()), newLinks(root, zerolog.Nop())
	check.NoError(t, l.add(session.Info{WWID: "a"}, "", "/dev/ublkb0", false, nil))
	check.NoError(t, other.add(session.Info{WWID: "b"}, "", "/dev/ublkb1", false, nil))
	l.survey()
	check.NoError(t, l.add(session.Info{WWID: "c"}, "", "/dev/ublkb1", false, nil))
	check.DeepEqual(t, sysfs.At(root).List(linkDir, "*"), []string{"srp-a", "srp-c"})
}
