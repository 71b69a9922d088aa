package attach_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
)

// withVolumes calls test with one session. Its LUN 1 has the volume vg/one, and its LUN 2 has vg/two.
func withVolumes(t *testing.T, test func(*testing.T, *fakehost.Machine, []backend.Attachment)) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		m.Map(2, fakesys.Unit{Size: 1 << 20, Serial: 2})
		sessions, failures := m.Login(t, fakehost.Controller, resolve.Options{}, fakehost.OnePort)
		check.DeepEqual(t, failures, nil)
		group := "LVM-" + strings.Repeat("g", 32)
		check.NoError(t, m.AddLayer("dm-1", "vg-one", group+"1", "sda"))
		check.NoError(t, m.AddLayer("dm-2", "vg-two", group+"2", "sdac"))
		test(t, m, sessions)
	}, fakehost.Left)
}

func TestAForcedLogoutDoesNotWaitForLVM(t *testing.T) {
	withVolumes(t, func(t *testing.T, m *fakehost.Machine, sessions []backend.Attachment) {
		check.NoError(t, m.AddProgram("lvm", "while [ -e $0 ]; do sleep 0.1; done")) // which ends with the tree
		ctx, cancel := context.WithTimeout(t.Context(), 8*time.Second)
		defer cancel()
		began := time.Now()
		removed, failures := m.Host(t).Logout(ctx, sessions, true)
		check.That(t, len(removed) == 1 && len(failures) == 0, "got %v, %v", removed, failures)
		check.That(t, time.Since(began) < 4*time.Second, "it has taken %v", time.Since(began))
		m.WantLog(t, "lvm is still running")
	})
}

func TestOneDiskInUseKeepsAllVolumesOfItsSession(t *testing.T) {
	withVolumes(t, func(t *testing.T, m *fakehost.Machine, sessions []backend.Attachment) {
		check.NoError(t, m.AddProgram("lvm", ""))
		check.NoError(t, m.Put("", "proc/swaps /dev/dm-2 partition"))
		check.Equal(t, m.Host(t).ReleaseVolumes(t.Context(), sessions, false), false)
		check.Equal(t, m.Get("calls"), "")
	})
}

func TestAForcedRetirementRemovesItsVolumeOnceClosed(t *testing.T) {
	withVolumes(t, func(t *testing.T, m *fakehost.Machine, sessions []backend.Attachment) {
		check.NoError(t, m.Put("", "proc/swaps /dev/dm-2 partition"))
		_, failures := m.Host(t).Retire(t.Context(), sessions, []uint64{2}, true)
		check.DeepEqual(t, failures, nil)
		m.WantLog(t, "remove the logical volume vg/two") // the tree has no device mapper to ask
		check.That(t, !strings.Contains(m.Log.String(), "vg/one"), "the log is %s", &m.Log)
	})
}

func TestADiskThatGoesIsNoLongerOnlineForLVM(t *testing.T) {
	for _, how := range []string{
		"logout", "forced logout", "retire", "forced retire", "limit", "rescan", "refused logout",
	} {
		t.Run(how, func(t *testing.T) {
			fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
				m.Map(2, fakesys.Unit{Size: 1 << 20, Serial: 2})
				sessions, failures := m.Login(t, fakehost.Controller, resolve.Options{}, fakehost.OnePort)
				check.DeepEqual(t, failures, nil)
				check.NoError(t, m.Put("sys/class/block", "sdac/dev 65:192"))
				check.NoError(t, m.Put("run/lvm", "pvs_online/ours 65:192\nvg:vg", "vgs_online/vg x", "pvs_online/local 7:0"))
				force, refused := strings.HasPrefix(how, "forced"), strings.HasPrefix(how, "refused")
				if force {
					check.NoError(t, m.AddLayer("dm-2", "vg-two", "LVM-"+strings.Repeat("g", 33), "sdac"))
					check.NoError(t, m.Put("", "proc/swaps /dev/dm-2 partition"))
				} else if refused {
					m.FlushErrors = map[string]error{"sda": errors.New("broken"), "sdac": errors.New("broken")}
				}
				switch h := m.Host(t); {
				case strings.HasSuffix(how, "logout"):
					_, failures = h.Logout(t.Context(), sessions, force)
				case strings.HasSuffix(how, "retire"):
					_, failures = h.Retire(t.Context(), sessions, []uint64{2}, force)
				case how == "rescan":
					m.Unmap(2)
					_, failures = h.Rescan(t.Context(), sessions)
				default:
					_, failures = h.Limit(t.Context(), sessions, []uint64{1})
				}
				check.That(t, len(failures) > 0 == refused, "got %v", failures)
				check.Equal(t, m.Get("run/lvm/pvs_online/ours") != "", refused)
				check.Equal(t, m.Get("run/lvm/vgs_online/vg") != "", refused)
				check.Equal(t, m.Get("run/lvm/pvs_online/local"), "7:0")
			}, fakehost.Left)
		})
	}
}
