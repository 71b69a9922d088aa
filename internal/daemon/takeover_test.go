package daemon

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// restartWithoutSocket logs in, and restarts the daemon after removing the directory of the session's socket.
func restartWithoutSocket(h *harness) backend.Attachment {
	a := h.login(h.newArray(1, target.Config{}).address)
	h.stop()
	check.NoError(h.t, os.Remove(filepath.Dir(h.socket)))
	h.start()
	return a
}

func TestAFailedTakeoverKeepsTheRecord(t *testing.T) {
	h := newHarness(t)
	a := restartWithoutSocket(h)
	attached, err := h.client.List(h.context())
	check.ErrorHas(t, err, "cannot take over "+h.dir.RecordFile(a.Name))
	check.ErrorHas(t, err, h.socket)
	check.Equal(t, len(attached), 1)
	check.Equal(t, attached[0].State, backend.Stopped)

	h.stop()
	check.NoError(t, os.Mkdir(filepath.Dir(h.socket), 0o700))
	h.start()
	h.connect(a.Disks[0]).read(512)
}

func TestALoginRepeatsAFailedTakeover(t *testing.T) {
	h := newHarness(t)
	a := restartWithoutSocket(h)
	_, failures := h.tryLogin(a.Address)
	check.Equal(t, len(failures), 1)
	check.ErrorHas(t, failures[0], "cannot take over")
	check.Equal(t, errcode.Of(failures[0]), errcode.BadInput)

	check.NoError(t, os.Mkdir(filepath.Dir(h.socket), 0o700))
	again := h.login(a.Address)
	check.That(t, again.Reused && again.Name == a.Name, "got a new session, %s", again.Name)
	check.Equal(t, again.State, backend.Running)
	h.connect(again.Disks[0]).read(512)
	check.Equal(t, len(h.sessions()), 1)
}

func TestOnlyAForcedLogoutGivesUpAFailedTakeover(t *testing.T) {
	h := newHarness(t)
	a := restartWithoutSocket(h)
	check.ErrorHas(t, h.client.Logout(h.context(), a.Name, false), "cannot take over")
	check.Equal(t, h.dir.HasSessions(), true)

	check.NoError(t, h.client.Logout(h.context(), a.Name, true))
	check.Equal(t, len(h.sessions()), 0)
	left, err := os.ReadDir(h.dir.Sessions())
	check.NoError(t, err)
	check.Equal(t, len(left), 0)
}
