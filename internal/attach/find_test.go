package attach_test

import (
	"testing"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
)

func TestFindTakesAWWID(t *testing.T) {
	const digits = "60014055b1ab00100000000000000000"
	all := []backend.Attachment{{Name: "host1", IOCGUID: 7}, {Name: "host2"}}
	for i, wwid := range []string{"naa." + digits, "eui.0000000000000007"} {
		all[i].Disks = make([]backend.Disk, 1)
		all[i].Disks[0].WWID = wwid
	}
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		for _, name := range []string{"naa." + digits, "3" + digits, "WWID=NAA." + digits} {
			found, err := m.Host(t).Find(t.Context(), all, name)
			check.That(t, len(found) == 1 && found[0].Name == "host1", "%s: got %v, %v", name, found, err)
			_, err = m.Host(t).Find(t.Context(), all[1:], name)
			fakehost.WantFailure(t, err, errcode.NotFound, "not attached")
		}
		_, err := m.Host(t).Find(t.Context(), all, "eui.0000000000000007")
		fakehost.WantFailure(t, err, errcode.BadInput, "both a disk and a target")
	})
}
