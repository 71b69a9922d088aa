package user_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/session"
)

func TestTransfersFitEveryPath(t *testing.T) {
	a := fakehost.Serve(t, target.Config{}, 512)
	ids := fmt.Sprintf("id_ext=%v,ioc_guid=%v,dest=", testbed.Entry.IDExt, testbed.Entry.IOCGUID)
	second := strings.Replace(a.Address, ":5555", ":5556", 1)
	targets := slices.Concat(fakehost.Parse(t, ids+a.Address), fakehost.Parse(t, ids+second+",max_sect=8"))
	b := a.Host(t).User

	sessions, failures := b.Login(t.Context(), targets, resolve.Options{}, user.RecoveryOptions{Recover: true})
	check.NoError(t, errors.Join(failures...))
	info, nexus := sessions[0].Disks[0].Info(), sessions[0].Nexus()
	check.NoError(t, sessions[0].Close())
	check.Equal(t, len(nexus.Paths), 2)
	check.Equal(t, info.MaxTransfer, 8*512)

	info.MaxTransfer = 1 << 20 // as it was recorded before the second path came
	resumed := b.Resume(nexus, []session.Info{info}, nil, user.RecoveryOptions{Recover: true})
	defer resumed.Close()
	check.Equal(t, resumed.Disks[0].Info().MaxTransfer, 8*512)
}
