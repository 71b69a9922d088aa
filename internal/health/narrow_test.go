package health

import (
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestNarrow(t *testing.T) {
	h := fourPaths(t)
	h.everyPath(0, fault(backend.FaultGone))
	h.lose(3)
	h.Targets = append(h.Targets, WantedTarget{Name: "backup"})
	h.Mounts = append(h.Mounts, WantedMount{Path: "/backup"})
	r := h.diagnose()
	const (
		both  = " | failed 0/4 | degraded 3/4"
		lun0  = "failed: lun_gone path_lost | failed 0/4"
		lun1  = "degraded: path_lost | degraded 3/4"
		array = "failed: lun_gone path_lost" + both
	)
	for names, want := range map[string]string{
		"array":              array,
		"Array":              array,
		"ARRAY/1":            lun1,
		"backup":             "failed: not_attached",
		"/backup":            "failed: not_mounted",
		"backup mpathb":      "failed: not_attached path_lost | degraded 3/4",
		"NAA.6000":           lun0,
		"sda":                lun0,
		"array/1":            lun1,
		"/data/":             lun1,
		"/dev/mapper/mpathb": lun1,
		"/dev/dm-1":          lun1,
		"host8":              "failed: lun_gone" + both,
		"mlx5_0:1":           "failed: lun_gone" + both,
		"mlx5_1:1":           array,
		"fe80::2:c903:0:a0":  array,
		"0x0002C903000000A0": array,
		"0000000000000002":   array,
	} {
		var s Selection
		for name := range strings.FieldsSeq(names) {
			check.That(t, s.Add(r, name), "%s names nothing", name)
		}
		if got := outline(r.Narrow(s)); got != want {
			t.Errorf("%s: got %s, want %s", names, got, want)
		}
	}
	for _, name := range []string{"", "host1", "/", "mapper", "aray"} {
		check.That(t, !new(Selection).Add(r, name), "%q names something", name)
	}
}

func TestNarrowToAPathLeavesTheOthersOut(t *testing.T) {
	h := fourPaths(t)
	h.Targets[0].MinPaths, h.failed = 4, []string{"/dev/sdb"}
	h.lose(3)
	r := h.diagnose()
	for name, want := range map[string]Level{"host8": OK, "host9": Degraded} {
		var s Selection
		s.Add(r, name)
		part := r.Narrow(s)
		check.Equal(t, part.Level, want)
		check.Equal(t, len(part.Disks[0].Paths), 1)
	}
}
