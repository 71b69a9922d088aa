package up

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
	"github.com/srpinit/srpinit/internal/volume"
)

// addVolume activates a logical volume of the group vg.
func (n *node) addVolume(device, name string, lower ...string) {
	check.NoError(n.t, n.AddLayer(device, "vg-"+name, "LVM-"+strings.Repeat("g", 32)+device, lower...))
}

func (n *node) survey(file string, use func(*survey)) {
	n.t.Helper()
	check.NoError(n.t, n.machine(file).look(n.t.Context(), func(s *survey) error {
		use(s)
		return nil
	}))
}

func TestAnUnmountClosesOnlyTheContainersWithAKeyFile(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		n.up(named)
		check.NoError(t, n.AddLayer("dm-0", "lower", "CRYPT-LUKS2-0-lower", "sda"))
		n.addVolume("dm-1", "lv", "dm-0")
		check.NoError(t, n.AddLayer("dm-2", "upper", "CRYPT-LUKS2-1-upper", "dm-1"))
		check.NoError(t, n.AddProgram("cryptsetup", "rm -r sys/class/block/dm-2 sys/class/block/dm-1/holders"))
		check.NoError(t, n.AddProgram("lvm", ""))
		n.survey(named+"mounts: [{source: /dev/vg/lv, key_file: key, path: /absent}]", func(s *survey) {
			m := s.mounts()[0]
			v, err := volume.FindMount(m.entry, s.disks(s.sessions, nil))
			check.NoError(t, err)
			_, err = m.search.Find(t.Context(), m.entry, s.disks(s.sessions, nil))
			check.NoError(t, err)
			s.remember(m, v)
			s.closeContainers(t.Context(), s.record.Mounts[m.Name])
		})
		calls := n.Get("calls")
		check.That(t, strings.HasSuffix(calls, " upper") && !strings.Contains(calls, "lvchange"), "the calls are %s", calls)
	}, first, second, third)
}

func TestAVolumeIsJudgedByAllItsDisks(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		n.Map(2, fakesys.Unit{Size: 1 << 20, Serial: 2})
		n.up(named)
		n.addVolume("dm-0", "wide", "sda", "sdac")
		n.addVolume("dm-1", "raid_rimage_0", "sda")
		n.addVolume("dm-2", "raid_rimage_1", "sdac")
		n.addVolume("dm-3", "raid", "dm-1", "dm-2")
		for _, c := range []struct {
			device  string
			failing []int
			want    mountState
		}{
			{"/dev/dm-0", nil, alive},
			{"/dev/dm-0", []int{1}, failing},
			{"/dev/dm-3", []int{0}, alive},
			{"/dev/dm-3", []int{0, 1}, failing},
		} {
			n.survey(named, func(s *survey) {
				disks := s.all[0].Disks
				for _, i := range c.failing {
					disks[i].Problem = "it is offline"
				}
				s.table["/absent"] = c.device
				s.record.Mounts["/absent"] = mountRecord{Device: c.device, WWID: disks[0].WWID}
				check.That(t, s.stateOf("/absent") == c.want, "%+v is in the state %v", c, s.stateOf("/absent"))
			})
		}
	}, first, second, third)
}

func TestAGroupLeavesAPathOnlyForAMapThatCanWork(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*backend.Attachment)
		leaves bool
	}{
		"sound": {func(*backend.Attachment) {}, true},
		"down":  {func(a *backend.Attachment) { a.State = "blocked" }, false},
		"clone": {func(a *backend.Attachment) { a.Disks[0].Number++ }, false},
	} {
		t.Run(name, func(t *testing.T) {
			onTwoPaths(t, func(t *testing.T, n array) {
				n.up(named)
				check.NoError(t, n.AddLayer("dm-0", "mpatha", "mpath-1", "sda"))
				check.NoError(t, n.Put("sys/class/block", "dm-0/size 2048"))
				n.addVolume("dm-1", "lv", "sdb")
				check.NoError(t, n.AddProgram("lvm", ""))
				n.survey(named, func(s *survey) {
					source := config.Source{Kind: "WWID", Value: s.all[0].Disks[0].WWID}
					v, err := volume.Find(source, s.disks(s.all, nil))
					check.NoError(t, err)
					c.change(&s.all[1])
					v.Paths = s.disks(s.all, nil)
					s.judgePaths(t.Context(), new(mount), v)
				})
				check.Equal(t, strings.Contains(n.Get("calls"), "lvchange"), c.leaves)
			})
		})
	}
}

func TestASearchActivatesOnlyTheGroupsOfTheFilesTargets(t *testing.T) {
	onFabric(t, func(t *testing.T, n *node) {
		n.up(named)
		image, id := make([]byte, 1<<20), strings.Repeat("p", 32)
		copy(image[512:], "LABELONE")
		copy(image[532:], "\x20\x00\x00\x00LVM2 001"+id)
		check.NoError(t, n.Put("", "dev/sda "+string(image), "sys/class/block/sda/size 2048"))
		check.NoError(t, n.AddProgram("lvm", `echo '{"report": [{"pv": [{"pv_uuid": "`+id+`"}], "lv": [{"lv_name": "lv"}],
			"vg": [{"vg_name": "vg", "vg_uuid": "g", "vg_missing_pv_count": "0"}]}]}'`))
		const byLabel, byName = "mounts: [{source: LABEL=x, path: /absent}]", "mounts: [{source: /dev/vg/lv, path: /absent}]"
		activating := []string{named + byLabel, "allow: [{ioc_guid: a00}]\n" + byLabel, byName}
		for _, file := range append(activating, byLabel, "targets: [0000000000000b00]\n"+byLabel) {
			n.survey(file, func(s *survey) {
				m := s.mounts()[0]
				_, err := m.search.Find(t.Context(), m.entry, s.disks(s.sessions, s.named(t.Context())))
				if slices.Contains(activating, file) {
					check.That(t, errors.As(err, new(*volume.ClosedError)), "%s gives %v", file, err)
				} else {
					check.ErrorHas(t, err, "vg is not searched")
				}
			})
		}
	}, first, second, third)
}
