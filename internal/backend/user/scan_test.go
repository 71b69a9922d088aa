package user_test

import (
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

func TestLoginNamesEachLUNThatIsNotReady(t *testing.T) {
	disks := fakehost.Disks(t, 512, 512, 512)
	a := fakehost.Serve(t, target.Config{Controllers: testbed.PortGroup(1, disks...)})
	disks[1].SetAccess(1, scsi.AccessStandby)
	disks[2].SetAccess(1, scsi.AccessTransitioning)
	ctx, cancel := errcode.WithTimeout(t.Context(), 2*time.Second)
	defer cancel()

	targets := fakehost.Parse(t, a.Address)
	sessions, failures := a.Host(t).User.Login(ctx, targets, resolve.Options{}, user.RecoveryOptions{Recover: true})
	check.That(t, len(sessions) == 1, "got %v", failures)
	defer sessions[0].Close()
	check.Equal(t, len(sessions[0].Disks), 1)
	_, err := sessions[0].Disks[0].ReadAt(make([]byte, 512), 0)
	check.NoError(t, err)

	check.That(t, len(failures) == 2, "got %d failures: %v", len(failures), failures)
	fakehost.WantFailure(t, failures[0], errcode.Failed, a.Address, "LUN 1", "where it is active")
	fakehost.WantFailure(t, failures[1], errcode.Failed, a.Address, "LUN 2", "`srpinit rescan`")
	check.That(t, errcode.Retryable(failures[0]) && errcode.Retryable(failures[1]), "waiting may help")
}
