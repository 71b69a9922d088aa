package kernel_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

const mebibyte = 1 << 20

// onTwoPaths runs test after a login from both local ports.
func onTwoPaths(t *testing.T, test func(*testing.T, *fakehost.Machine, *attach.Host)) {
	fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
		logIn(t, m, resolve.Options{})
		test(t, m, m.Host(t))
	}, fakehost.Left)
}

func logIn(t *testing.T, m *fakehost.Machine, o resolve.Options) {
	t.Helper()
	attached, failures := m.Login(t, fakehost.Controller, o)
	check.NoError(t, errors.Join(failures...))
	check.Equal(t, len(attached), 2)
}

func listed(t *testing.T, h *attach.Host) []backend.Attachment {
	t.Helper()
	sessions, err := h.Kernel.List(t.Context())
	check.NoError(t, err)
	return sessions
}

// wantDisks checks that each session has these disks, each as LUN:MiB, and then "ro" if it is read-only.
func wantDisks(t *testing.T, h *attach.Host, want string) {
	t.Helper()
	sessions := listed(t, h)
	check.Equal(t, len(sessions), 2)
	for _, a := range sessions {
		var got []string
		for _, d := range a.Disks {
			got = append(got, fmt.Sprintf("%d:%d%s", d.Number, d.Size/mebibyte, map[bool]string{true: "ro"}[d.ReadOnly]))
		}
		check.Equal(t, strings.Join(got, " "), want)
	}
}

func rescan(t *testing.T, h *attach.Host) {
	t.Helper()
	_, failures := h.Rescan(t.Context(), listed(t, h))
	check.NoError(t, errors.Join(failures...))
}

// tend runs the daemon's care for a time.
func tend(t *testing.T, h *attach.Host, length time.Duration, meanwhile ...func()) {
	ctx, stop := context.WithCancel(t.Context())
	var daemon sync.WaitGroup
	defer daemon.Wait()
	defer stop()
	daemon.Go(func() { h.Tend(ctx) })
	time.Sleep(length)
	for _, step := range meanwhile {
		synctest.Wait()
		step()
		time.Sleep(length)
	}
}

func wantLines(t *testing.T, m *fakehost.Machine, times int, parts ...string) {
	t.Helper()
	for _, part := range parts {
		check.That(t, strings.Count(m.Log.String(), part) == times, "want %q %d times in\n%s", part, times, &m.Log)
	}
}

func TestDaemonFollowsLUNs(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		tend(t, h, time.Minute,
			func() {
				m.Map(1, fakesys.Unit{Size: 3 * mebibyte, Protected: true})
				m.Map(2, fakesys.DefaultUnit)
			},
			func() {
				wantDisks(t, h, "1:3ro 2:1")
				m.Map(1, fakesys.Unit{Size: 3 * mebibyte})
				m.Unmap(2)
			},
			func() {
				wantDisks(t, h, "1:3")
				m.Map(1, fakesys.DefaultUnit)
			},
			func() {},
		)
		wantDisks(t, h, "1:3") // the daemon leaves a shrunk disk as it is
		wantLines(t, m, 1, "added a disk", "a disk has grown", "now write-protected", "writable again", "removed a disk",
			"1 MiB instead of 3 MiB")
		rescan(t, h)
		wantDisks(t, h, "1:1")
	})
}

func TestOnlyAdoptedSessionsAreTended(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		check.NoError(t, os.RemoveAll(filepath.Join(string(m.Tree), "run/srpinit/kernel"))) // now they are another's
		m.Map(2, fakesys.DefaultUnit)
		m.Map(3, fakesys.DefaultUnit)
		tend(t, h, time.Minute)
		check.Equal(t, len(m.Batches()), 0)

		adopted, _ := h.Attach(t.Context(), fakehost.Parse(t, fakehost.Controller), resolve.Options{LUNs: []uint64{1, 2}},
			backend.AttachOptions{Adopt: true})
		check.That(t, attach.Tended(listed(t, h)[0]), "rescan would leave it out")
		wantDisks(t, h, "1:1 2:1")
		m.Map(2, fakesys.Unit{Size: 2 * mebibyte})
		tend(t, h, time.Minute)
		wantDisks(t, h, "1:1 2:2")

		h.Kernel.Disown(adopted...)
		m.Unmap(2)
		tend(t, h, time.Minute)
		wantDisks(t, h, "1:1 2:2")
	})
}

func TestRetiredLUNStaysAway(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		m.Map(2, fakesys.DefaultUnit)
		rescan(t, h)
		m.FlushErrors = map[string]error{"sdbc": errors.New("no space")}
		_, failures := h.Retire(t.Context(), listed(t, h)[:1], []uint64{2}, false)
		check.ErrorIs(t, errors.Join(failures...), blockdev.ErrFlush)
		wantDisks(t, h, "1:1 2:1")
		check.Equal(t, len(listed(t, h)[0].Retired), 0)

		m.FlushErrors = nil
		_, failures = h.Retire(t.Context(), listed(t, h)[:1], []uint64{2}, false)
		check.NoError(t, errors.Join(failures...))
		wantDisks(t, h, "1:1")

		rescan(t, h)
		tend(t, h, time.Minute)
		logIn(t, m, resolve.Options{})
		check.NoError(t, h.Kernel.Logout(t.Context(), listed(t, h)[0], false))
		logIn(t, m, resolve.Options{LUNs: []uint64{1, 2}, Suppressed: resolve.Suppressed(t.TempDir())}) // the daemon's
		wantDisks(t, h, "1:1")

		logIn(t, m, resolve.Options{LUNs: []uint64{2}})
		wantDisks(t, h, "1:1 2:1")
	})
}

func TestOpenDiskIsRetiredOnlyByForce(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		check.NoError(t, m.Put("proc/77", "comm database", "fd/0"))
		check.NoError(t, os.Symlink("/dev/sdb", filepath.Join(string(m.Tree), "proc/77/fd/3")))
		_, failures := h.Retire(t.Context(), listed(t, h), []uint64{1}, false)
		check.ErrorHas(t, errors.Join(failures...), "open in process 77 (database)")
		wantDisks(t, h, "1:1")
		_, failures = h.Retire(t.Context(), listed(t, h), []uint64{1}, true)
		check.NoError(t, errors.Join(failures...))
		wantDisks(t, h, "")
	})
}

func TestRetireWaitsForAPassingOpener(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		check.NoError(t, m.Put("proc/77", "comm kpartx", "fd/0"))
		descriptor := filepath.Join(string(m.Tree), "proc/77/fd/3")
		check.NoError(t, os.Symlink("/dev/sdb", descriptor))
		time.AfterFunc(time.Second, func() { _ = os.Remove(descriptor) })
		_, failures := h.Retire(t.Context(), listed(t, h), []uint64{1}, false)
		check.NoError(t, errors.Join(failures...))
		wantDisks(t, h, "")
	})
}

func TestRefusingLUNIsNotRetiredWithoutAFlush(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		m.Map(1, *refusing(scsi.HardwareError, 0))
		m.FlushErrors = map[string]error{"sda": errors.New("input/output error")}
		_, failures := h.Retire(t.Context(), listed(t, h), []uint64{1}, false)
		check.ErrorIs(t, errors.Join(failures...), blockdev.ErrFlush)
	})
}

func TestRetirementEndsWithTheLastSession(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		_, failures := h.Retire(t.Context(), listed(t, h), []uint64{1}, false)
		check.NoError(t, errors.Join(failures...))
		_, failures = h.Logout(t.Context(), listed(t, h), false)
		check.NoError(t, errors.Join(failures...))
		logIn(t, m, resolve.Options{})
		wantDisks(t, h, "1:1")
	})
}

func TestLogoutRemovesTheRecordOfALostSession(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		check.NoError(t, h.Driver.Store(t.Context(), filepath.Join(string(m.Tree), firstRemote, "delete"), "1"))
		check.Equal(t, len(listed(t, h)), 1)
		check.NoError(t, h.Kernel.Logout(t.Context(), listed(t, h)[0], false))
		check.Equal(t, h.Driver.HasRecords(), false)
	})
}

func TestLimit(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		m.Map(2, fakesys.DefaultUnit)
		rescan(t, h)
		_, failures := h.Limit(t.Context(), listed(t, h), []uint64{2})
		check.NoError(t, errors.Join(failures...))
		rescan(t, h)
		tend(t, h, time.Minute)
		wantDisks(t, h, "2:1")
		logIn(t, m, resolve.Options{})
		wantDisks(t, h, "1:1 2:1")
	})
}

func TestGoneLUNDoesNotBlockALogout(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		m.FlushErrors = map[string]error{"sda": errors.New("input/output error")}
		check.ErrorIs(t, h.Kernel.Logout(t.Context(), listed(t, h)[0], false), blockdev.ErrFlush)
		m.Unmap(1)
		check.NoError(t, h.Kernel.Logout(t.Context(), listed(t, h)[0], false))
		check.Equal(t, len(listed(t, h)), 1)
	})
}

func TestDiskHasTheSizeOfItsMap(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		m.Map(1, fakesys.Unit{Size: 2 * mebibyte})
		for _, path := range []string{"sda", "sdb"} {
			check.NoError(t, m.Put("sys/class/block", path+"/holders/dm-0", path+"/size 4096", "dm-0/slaves/"+path))
		}
		check.NoError(t, m.Put("sys/class/block/dm-0", "dm/uuid mpath-1", "dm/name mpatha", "size 2048"))
		_, failures := h.Rescan(t.Context(), listed(t, h))
		check.ErrorHas(t, errors.Join(failures...), "mpatha keeps its size of 1 MiB: multipathd is not running")
		wantDisks(t, h, "1:1")
	})
}

func TestAnUnwantedLUNIsRemovedOnlyAfterItsProbe(t *testing.T) {
	const unit = "sys/class/scsi_host/host0/device/target0:0:0/0:0:0:2/state"
	for _, probeEnds := range []bool{true, false} {
		fakehost.Run(t, func(t *testing.T, m *fakehost.Machine) {
			m.Map(2, fakesys.Unit{Size: mebibyte, Serial: 2, Unprobed: true})
			var login sync.WaitGroup
			defer login.Wait()
			login.Go(func() {
				_, failures := m.Login(t, fakehost.Stated, resolve.Options{LUNs: []uint64{1}}, fakehost.OnePort)
				check.DeepEqual(t, failures, nil)
			})
			time.Sleep(time.Second)
			check.Equal(t, m.Get(unit), "running")
			if probeEnds {
				check.NoError(t, m.Put("dev", "sdac"))
				time.Sleep(100 * time.Millisecond)
			} else {
				time.Sleep(2 * time.Second)
			}
			check.Equal(t, m.Get(unit), "")
		}, fakehost.Left)
	}
}
