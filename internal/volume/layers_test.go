package volume

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/tool"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
)

// machine is a tree with layers. The lab suite has the real lvm and cryptsetup.
type machine struct {
	fakesys.Tree
	t *testing.T
}

func newMachine(t *testing.T) machine { return machine{fakesys.Tree(t.TempDir()), t} }

func id(letter string) string { return strings.Repeat(letter, 32) }

// physical returns a disk that is a physical volume.
func (m machine) physical(name, uuid string) Disk {
	d := disk(m.t, m.Tree, name, "naa."+name)
	image := make([]byte, 4096)
	copy(image[512:], "LABELONE")
	binary.LittleEndian.PutUint32(image[512+20:], 32)
	copy(image[512+24:], "LVM2 001"+id(uuid))
	check.NoError(m.t, m.Put("", "dev/"+name+" "+string(image), "sys/class/block/"+name+"/size 8"))
	return d
}

// layer adds a device with a file system that has the label data.
func (m machine) layer(device, name, uuid string, lower ...string) blockdev.Device {
	check.NoError(m.t, m.AddLayer(device, name, uuid, lower...))
	return disk(m.t, m.Tree, device, "").Device
}

func (m machine) program(name, script string) { check.NoError(m.t, m.AddProgram(name, script)) }

// report spells a group with the volume lv as lvm does.
func report(name, uuid string, missing int, member string) string {
	return fmt.Sprintf(`{"vg": [{"vg_name": %q, "vg_uuid": %q, "vg_missing_pv_count": "%d"}],
		"pv": [{"pv_uuid": %q}], "lv": [{"lv_name": "lv"}]}`, name, id(uuid), missing, id(member))
}

func (m machine) groups(reports ...string) {
	m.program("lvm", `echo '{"report": [`+strings.Join(reports, ",")+`]}'`)
}

func (m machine) find(source string, disks ...Disk) (Volume, error) {
	s := config.Source{Kind: "DEVICE", Value: source}
	if label, ok := strings.CutPrefix(source, "LABEL="); ok {
		s = config.Source{Kind: "LABEL", Value: label}
	}
	return (&Search{Root: string(m.Tree)}).Find(m.t.Context(), config.Mount{Source: s}, disks)
}

func TestAnActiveVolumeIsFoundOnlyOnTheDisks(t *testing.T) {
	m := newMachine(t)
	a, b := m.physical("sda", "a"), m.physical("sdb", "b")
	m.physical("vda", "v")
	m.layer("dm-0", "local-lv", "LVM-"+id("l")+id("0"), "vda")
	m.layer("dm-1", "my--vg-lv-real", "LVM-"+id("g")+id("1")+"-real", "sda", "sdb")
	m.layer("dm-2", "my--vg-lv", "LVM-"+id("g")+id("1"), "dm-1")
	m.layer("dm-3", "my--vg-copy-cow", "LVM-"+id("g")+id("2")+"-cow", "sdb")
	m.layer("dm-4", "my--vg-copy", "LVM-"+id("g")+id("2"), "dm-1", "dm-3")
	b.ReadOnly = true
	for source, want := range map[string]string{
		"/dev/my-vg/lv": "/dev/dm-2", "/dev/mapper/my--vg-lv": "/dev/dm-2", "/dev/disk/by-id/dm-name-my--vg-lv": "/dev/dm-2",
		"LABEL=data": "/dev/dm-2", "/dev/my-vg/copy": "/dev/dm-4",
	} {
		v, err := m.find(source, a, b)
		check.NoError(t, err)
		check.That(t, v.Path == want && len(v.Bases()) == 2 && v.Disk.ReadOnly, "%s: got %+v", source, v)
	}
	_, err := m.find("/dev/mapper/local-lv", a, b)
	check.ErrorIs(t, err, ErrMissing)
	_, err = m.find("/dev/local/lv", a, b)
	check.ErrorIs(t, err, tool.MissingError("lvm"))

	clone := m.physical("sdc", "a")
	for _, source := range []string{"/dev/my-vg/lv", "LABEL=data"} {
		_, err = m.find(source, a, b, clone)
		check.ErrorIs(t, err, ErrTwins)
	}
	clone.Down = true
	_, err = m.find("/dev/my-vg/lv", a, b, clone)
	check.ErrorIs(t, err, ErrUnread)
	m.groups(report("my-vg", "g", 0, "a"), report("my-vg", "h", 0, "d"))
	_, err = m.find("/dev/my-vg/lv", a, b, m.physical("sdd", "d"))
	check.ErrorIs(t, err, ErrTwins)
}

func TestASearchActivatesOnlyAWholeGroupOnItsOwnDisks(t *testing.T) {
	m := newMachine(t)
	disks := []Disk{m.physical("sda", "a"), m.physical("sdb", "b"), m.physical("sdc", "c")}
	m.groups(report("vg", "g", 0, "a"), report("part", "p", 1, "b"), report(`x"]} y`, "x", 0, "c"))
	_, err := m.find("/dev/part/lv", disks...)
	check.That(t, errors.Is(err, ErrMissing) && errors.Is(err, ErrPartial), "got %v", err)
	_, err = m.find("/dev/vg/lv", disks...)
	closed, ok := errors.AsType[*ClosedError](err)
	check.That(t, ok && !strings.Contains(m.Get("calls"), "change"), "got %v after %s", err, m.Get("calls"))
	check.ErrorIs(t, closed.Open(t.Context()), errNotActive)
	_, call, _ := strings.Cut(m.Get("calls"), "lvchange")
	check.That(t, strings.Contains(call, `filter=["a|^/dev/sda$|","r|.*|"]`), "lvm has got %s", call)

	search := Search{Root: string(m.Tree)}
	absent := config.Mount{Source: config.Source{Kind: "LABEL", Value: "absent"}}
	_, err = search.Find(t.Context(), absent, disks)
	closed, _ = errors.AsType[*ClosedError](err)
	m.program("lvm", "")
	closed.PassOver(closed.Open(t.Context()))
	_, err = search.Find(t.Context(), absent, disks)
	check.ErrorIs(t, err, ErrMissing)
	check.ErrorHas(t, err, "lvm's filter or devices file leaves vg out")
	check.That(t, !strings.Contains(m.Get("calls"), "vgchange"), "lvm has got %s", m.Get("calls"))
}

func TestASearchObeysEventActivation(t *testing.T) {
	for setting, activates := range map[string]bool{"event_activation=0": false, "event_activation=1": true} {
		m := newMachine(t)
		m.groups(report("vg", "g", 0, "a"))
		_, err := m.find("LABEL=absent", m.physical("sda", "a"))
		closed, ok := errors.AsType[*ClosedError](err)
		check.That(t, ok, "got %v", err)
		m.program("lvm", "case $1 in lvmconfig) echo "+setting+";; vgs) echo "+id("g")+";; esac")
		check.Equal(t, closed.Open(t.Context()) == nil, activates)
		check.Equal(t, strings.Contains(m.Get("calls"), "vgchange"), activates)
	}
}

func TestAMountWithAContainerStaysInsideIt(t *testing.T) {
	m := newMachine(t)
	disks := []Disk{m.physical("sda", "a"), m.physical("sdb", "b")}
	m.layer("dm-0", "secret", "CRYPT-LUKS2-0-secret", "sda")
	m.layer("dm-1", "in-lv", "LVM-"+id("g")+id("1"), "dm-0")
	m.layer("dm-2", "out-lv", "LVM-"+id("h")+id("2"), "sdb")
	luks := &config.LUKS{Containers: []config.Container{{Source: config.Source{Value: "sda", LUN: 1}}}}
	for path, want := range map[string]error{"/dev/in/lv": nil, "/dev/out/lv": ErrOutside} {
		mount := config.Mount{Source: config.Source{Kind: "DEVICE", Value: path}, LUKS: luks}
		_, err := (&Search{Root: string(m.Tree)}).Find(t.Context(), mount, disks)
		check.That(t, errors.Is(err, want), "%s: got %v", path, err)
	}
}

func TestARAIDOutlivesOneDisk(t *testing.T) {
	m := newMachine(t)
	m.physical("sda", "a")
	for i, lower := range []string{"sda", "nbd0"} {
		m.layer(fmt.Sprint("dm-", i), fmt.Sprint("vg-lv_rimage_", i), "LVM-"+id("g")+id(fmt.Sprint(i)), lower)
	}
	raid := m.layer("dm-2", "vg-lv", "LVM-"+id("g")+id("r"), "dm-0", "dm-1")
	stripes := m.layer("dm-3", "vg-wide", "LVM-"+id("g")+id("s"), "sda", "nbd0")
	inside := m.layer("dm-4", "secret", "CRYPT-LUKS2-0-secret", "dm-3")
	all, none := func(string) bool { return true }, func(string) bool { return false }
	check.Equal(t, len(Severed(stripes, all)), 0)
	check.Equal(t, len(Severed(inside, none)), 2)
	check.Equal(t, len(Severed(raid, none)), 0)
	check.NoError(t, os.RemoveAll(string(m.Tree)+"/sys/class/block/sda"))
	check.Equal(t, len(Severed(raid, none)), 3)
}

func TestReleaseGoesFromTheTopAndLeavesWhatIsElsewhere(t *testing.T) {
	m := newMachine(t)
	ours := m.physical("sda", "a").Device
	m.layer("dm-0", "lower", "CRYPT-LUKS2-0-lower", "sda")
	m.layer("dm-1", "vg-lv", "LVM-"+id("g")+id("1"), "dm-0")
	m.layer("dm-2", "upper", "CRYPT-LUKS2-1-upper", "dm-1")
	m.layer("dm-3", "vg-local", "LVM-"+id("g")+id("3"), "vda")
	const remove = `for name; do :; done; cd sys/class/block
		device=$(grep -lx $(echo $name | tr / -) */dm/name | cut -d/ -f1); rm -r $device */holders/$device`
	m.program("lvm", remove)
	m.program("cryptsetup", remove)

	check.That(t, Idle(t.Context(), ours), "an idle stack is in use")
	for _, use := range []string{"proc/swaps /dev/dm-2 partition", "sys/class/block/dm-2/holders/md0"} {
		check.NoError(t, m.Put("", use))
		check.That(t, !Idle(t.Context(), ours), "%s is no use", use)
		check.NoError(t, os.Remove(filepath.Join(string(m.Tree), strings.Fields(use)[0])))
	}
	check.NoError(t, m.Put("", "sys/class/block/dm-0/dev 254:0", "run/lvm/pvs_online/a 254:0\nvg:vg",
		"run/lvm/pvs_online/v 253:0\nvg:vg", "run/lvm/vgs_online/vg"))
	check.NoError(t, Release(t.Context(), ours))
	online, _ := filepath.Glob(string(m.Tree) + "/run/lvm/*/*")
	check.DeepEqual(t, online, []string{string(m.Tree) + "/run/lvm/pvs_online/v"})
	var names []string
	for call := range strings.Lines(m.Get("calls")) {
		_, name, _ := strings.Cut(strings.TrimSpace(call), " -- ")
		names = append(names, name)
	}
	check.DeepEqual(t, names, []string{"upper", "vg/lv", "lower"})

	// Without its store, the snapshot of a local volume would miss writes.
	m.layer("dm-4", "vg-copy-cow", "LVM-"+id("g")+id("4")+"-cow", "sda")
	m.layer("dm-5", "vg-origin-real", "LVM-"+id("g")+id("5")+"-real", "vda")
	m.layer("dm-6", "vg-origin", "LVM-"+id("g")+id("5"), "dm-5")
	m.layer("dm-7", "vg-copy", "LVM-"+id("g")+id("4"), "dm-5", "dm-4")
	check.ErrorHas(t, Release(t.Context(), ours), "vg/copy stays active")
}
