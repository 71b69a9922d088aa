package client

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/session"
)

// listing returns a daemon's answer that has one running session.
func listing(t *testing.T, a api.Attachment) string {
	a.Name, a.State = "srp0", backend.Running
	text, err := json.Marshal(api.Response{Attachments: []api.Attachment{a}})
	check.NoError(t, err)
	return string(text)
}

func TestADiskIsShownAsItsDeviceIs(t *testing.T) {
	root := t.TempDir()
	dir := filepath.Join(root, "sys/class/block/ublkb0")
	check.NoError(t, os.MkdirAll(dir, 0o755))
	check.NoError(t, os.WriteFile(filepath.Join(dir, "size"), []byte("8\n"), 0o600))
	check.NoError(t, os.WriteFile(filepath.Join(dir, "ro"), []byte("1\n"), 0o600))
	answer := listing(t, api.Attachment{Disks: []api.Disk{{Info: session.Info{Size: 1 << 20}, Device: "/dev/ublkb0"}}})
	c := fakeDaemon(t, func(api.Request) string { return answer })
	attached, err := NewBackend(c, ibsrp.Driver{Root: root}, zerolog.Nop()).Checked(t.Context())
	check.NoError(t, err)
	check.Equal(t, attached[0].Disks[0].Info, session.Info{Size: 4096, ReadOnly: true})
}

func TestOnlyALUNThatStaysGoneIsRemoved(t *testing.T) {
	var answer atomic.Pointer[string]
	var prunes atomic.Int64
	c := fakeDaemon(t, func(r api.Request) string {
		if r.Operation == api.OpPrune {
			prunes.Add(1)
		}
		return *answer.Load()
	})
	check.NoError(t, c.Dir.Create())
	check.NoError(t, os.WriteFile(c.Dir.RecordFile("srp0"), nil, 0o600))
	b := NewBackend(c, ibsrp.Driver{}, zerolog.Nop())
	var tended map[diskName]tendedDisk
	run := func(fault backend.Fault, rounds int) int64 {
		answer.Store(new(listing(t, api.Attachment{Frontend: "socket", Disks: []api.Disk{{Fault: string(fault)}}})))
		for range rounds {
			tended = b.tendOnce(t.Context(), tended)
		}
		return prunes.Load()
	}
	check.Equal(t, run(backend.FaultGone, goneRounds-1), 0)
	check.Equal(t, run(backend.FaultChanged, goneRounds), 0)
	check.Equal(t, run(backend.FaultGone, goneRounds-1), 0)
	check.Equal(t, run(backend.FaultGone, 1), 1)
}

func TestWhatAReleasedDaemonCannotDoIsExplained(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "deleted")
	answer := listing(t, api.Attachment{Frontend: "socket", Socket: socket, Disks: []api.Disk{{Export: "0"}}})
	c := fakeDaemon(t, func(r api.Request) string {
		if slices.Contains([]api.Operation{api.OpAttach, api.OpAttached, api.OpSettle}, r.Operation) {
			return answer
		}
		return `{"Failures": [{"Text": "the running service has no operation \"` + string(r.Operation) + `\"", "Kind": 1}]}`
	})
	b := NewBackend(c, ibsrp.Driver{}, zerolog.Nop())
	attached, failures := b.Attach(t.Context(), nil, resolve.Options{}, backend.AttachOptions{Frontend: backend.Socket})
	check.That(t, len(attached) == 0 && len(failures) == 1, "got %v and %v", attached, failures)
	check.ErrorHas(t, failures[0], "has been deleted")
	_, retireErr := b.Retire(t.Context(), backend.Attachment{Name: "srp0"}, []uint64{0}, false)
	_, limitErr := b.Limit(t.Context(), backend.Attachment{Name: "srp0"}, []uint64{1})
	for _, err := range []error{retireErr, limitErr, c.CanDrain(t.Context(), "srp0", "192.0.2.2:5555")} {
		check.That(t, strings.Contains(errcode.Hint(err), "earlier release"), "got %v: %s", err, errcode.Hint(err))
	}
}

func TestTheClientChecksTheSocketOfAReleasedDaemon(t *testing.T) {
	listener, owner := listenAsDaemon(t)
	defer listener.Close()
	socket := owner.Dir.Socket()
	answer := listing(t, api.Attachment{Frontend: "socket", Socket: socket, Disks: []api.Disk{{Export: "0"}}})
	c := fakeDaemon(t, func(api.Request) string { return answer })
	wantFault := func(want backend.Fault) {
		t.Helper()
		attached, err := c.Checked(t.Context())
		check.NoError(t, err)
		check.Equal(t, attached[0].Disks[0].Fault, want)
		check.That(t, strings.Contains(attached[0].Unchecked, "earlier release"), "got %q", attached[0].Unchecked)
	}
	wantFault("")
	check.NoError(t, os.Remove(socket))
	wantFault(backend.FaultExport)
	check.NoError(t, os.WriteFile(socket, nil, 0o600))
	wantFault(backend.FaultExport)
}
