package user_test

import (
	"testing"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

func TestSparePathsShowTheirCondition(t *testing.T) {
	a := newArray(t, 3)
	s := a.open(a.recovery())
	a.ports[1].refuse(srp.RejectChannelLimit)
	a.ports[2].silent.Store(true)
	s.CheckPaths(t.Context())
	first := s.Attachment()
	check.Equal(t, states(first), "running refused unreachable")
	wantText(t, first.PathStates[1].Reason, "no ACL")
	check.That(t, first.DownSince.IsZero() && !first.PathStates[1].DownSince.IsZero(), "got %+v", first)
	s.CheckPaths(t.Context())
	check.Equal(t, s.Attachment().PathStates[1].DownSince, first.PathStates[1].DownSince)
	check.Equal(t, a.logged("refuses logins"), 1)
	check.Equal(t, a.logged("does not work"), 1)

	a.ports[1].refuse(0)
	a.ports[2].silent.Store(false)
	healed := awaitStates(t, s, "running spare spare")
	check.DeepEqual(t, healed.PathStates[1], backend.PathState{State: backend.Spare})
	check.Equal(t, a.logged("works again"), 2)
	check.Equal(t, healed.Reconnects, 0)
	check.Equal(t, a.ports[0].evicting.Load()+a.ports[1].evicting.Load()+a.ports[2].evicting.Load(), 1)
}

func TestSparePathsAreProbedWithoutACheck(t *testing.T) {
	a := newArray(t, 2)
	a.ports[1].refuse(srp.RejectChannelLimit)
	ro := a.recovery()
	ro.Probe = true
	s := a.open(ro)
	await(t, "the probe", func() bool { return states(s.Attachment()) == "running refused" })
	check.Equal(t, a.ports[0].logins.Load(), 1)
}

func TestPathThatRefusedTheFirstLoginIsNoSpare(t *testing.T) {
	a := newArray(t, 2)
	a.ports[0].refuse(srp.RejectChannelLimit)
	check.Equal(t, states(a.open(a.recovery()).Attachment()), "refused running")
}

func TestTargetWithoutFurtherChannelsIsNotBlamed(t *testing.T) {
	a := newArray(t, 2)
	s := a.open(a.recovery())
	for _, p := range a.ports {
		p.onlyFurther.Store(true)
		p.refuse(srp.RejectMultichannelUnsupported)
	}
	s.CheckPaths(t.Context())
	check.Equal(t, states(s.Attachment()), "running spare")
	check.Equal(t, a.ports[1].logins.Load(), 1)
}

func TestRefusedSessionSaysWhyAndSinceWhen(t *testing.T) {
	a := newArray(t, 2)
	s := a.open(a.recovery())
	a.ports[0].refuse(srp.RejectInsufficientResources)
	a.ports[1].silent.Store(true)
	a.ports[0].disconnect()
	first := awaitStates(t, s, "paused unreachable")
	tried := a.ports[0].logins.Load()
	await(t, "more logins", func() bool { return a.ports[0].logins.Load() > tried+3 })
	later := s.Attachment()
	for _, reason := range []string{first.Reason, later.Reason, later.PathStates[0].Reason} {
		wantText(t, reason, "the target port is probably disabled")
	}
	check.That(t, !later.DownSince.IsZero() && later.DownSince.Equal(first.DownSince), "got %v", later.DownSince)
	check.Equal(t, a.logged("refuses logins"), 1)

	a.ports[0].refuse(0)
	await(t, "the return", func() bool { return a.logged("logged in again") == 1 })
	back := s.Attachment()
	check.DeepEqual(t, back.PathStates[0], backend.PathState{State: backend.Running, Reconnects: 1})
	check.That(t, back.DownSince.IsZero() && back.Reason == "", "got %+v", back)
}

func TestLostLargeRepliesStayNamedAcrossAReconnect(t *testing.T) {
	a := newArray(t, 1)
	s := a.open(a.recovery())
	a.ports[0].losesLargeOut.Store(true)
	s.CheckPaths(t.Context())
	wantText(t, s.Attachment().Trouble, "large ones from the target are lost")
	a.ports[0].disconnect()
	await(t, "a reconnect", func() bool { return s.Attachment().Reconnects == 1 })
	wantText(t, s.Attachment().Trouble, "path.mtu=1024")
	check.Equal(t, a.logged("are lost"), 1)

	a.ports[0].losesLargeOut.Store(false)
	await(t, "the end of the trouble", func() bool {
		s.CheckPaths(t.Context())
		return s.Attachment().Trouble == ""
	})
}

func TestStalledReadIsExplainedWithoutACheck(t *testing.T) {
	a := newArray(t, 1, "command_timeout=10s")
	s := a.open(a.recovery())
	a.ports[0].losesLargeOut.Store(true)
	read := make(chan error, 1)
	go func() {
		_, err := s.Disks[0].ReadAt(make([]byte, 64<<10), 0)
		read <- err
	}()
	await(t, "the diagnosis", func() bool { return s.Attachment().Trouble != "" })
	a.ports[0].losesLargeOut.Store(false)
	check.NoError(t, <-read)
}

// Each channel dies of the write sooner than a probe beside it could end.
func TestSessionLeavesAPathThatLosesLargeWrites(t *testing.T) {
	a := newArray(t, 2, "recovery.lun_reset=true", "command_timeout=1s", "recovery.abort_timeout=100ms")
	s := a.open(a.recovery())
	a.ports[0].losesLargeIn.Store(true)
	_, err := s.Disks[0].WriteAt(make([]byte, 64<<10), 0)
	check.NoError(t, err)
	await(t, "the diagnosis", func() bool {
		s.CheckPaths(t.Context())
		return a.logged("large ones to the target are lost") == 1
	})
	after := s.Attachment()
	check.Equal(t, states(after), "unreachable running")
	check.Equal(t, after.Trouble, "")
}

func TestProbePassesOnAPowerOnOfThePathInUse(t *testing.T) {
	a := newArray(t, 2, "recovery.keepalive=1h")
	s := a.open(a.recovery())
	flushAfterPowerOn := func(p *port) error {
		_, err := s.Disks[0].WriteAt(make([]byte, 512), 0)
		check.NoError(t, err)
		p.poweredOn.Store(true)
		s.CheckPaths(t.Context())
		check.That(t, !p.poweredOn.Load(), "no probe has taken the attention")
		return s.Disks[0].Sync()
	}
	check.NoError(t, flushAfterPowerOn(a.ports[1]))
	check.ErrorHas(t, flushAfterPowerOn(a.ports[0]), "lost an earlier write")
}
