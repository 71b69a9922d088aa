package user_test

import (
	"net/netip"
	"testing"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

func TestPathsShowTheirCondition(t *testing.T) {
	a := newArray(t, 3)
	a.ports[1].refuse(srp.RejectChannelLimit)
	s := a.open(a.recovery())
	a.ports[2].silent.Store(true)
	await(t, "the loss of an idle path", func() bool { return states(s.Attachment()) == "running refused unreachable" })
	first := s.Attachment()
	wantText(t, first.PathStates[1].Reason, "no ACL")
	check.That(t, first.DownSince.IsZero() && !first.PathStates[1].DownSince.IsZero(), "got %+v", first)
	s.CheckPaths(t.Context())
	check.Equal(t, s.Attachment().PathStates[1].DownSince, first.PathStates[1].DownSince)
	check.Equal(t, a.logged("refuses logins"), 1)
	check.Equal(t, a.logged("lost a path"), 1)

	a.ports[1].refuse(0)
	a.ports[2].silent.Store(false)
	await(t, "the return", func() bool { return a.logged("works again") == 2 })
	healed := s.Attachment()
	check.Equal(t, states(healed), "running running running")
	check.DeepEqual(t, healed.PathStates[1], backend.PathState{State: backend.Running, Channels: 1})
	check.Equal(t, healed.Reconnects, 1)
	check.Equal(t, a.logged("I/O waits"), 0)
	check.Equal(t, a.ports[0].evicting.Load()+a.ports[1].evicting.Load()+a.ports[2].evicting.Load(), 1)
}

func TestPathsComeAndGoUnderWrites(t *testing.T) {
	a := newArray(t, 0, "channels=2")
	a.emulate = target.LIO
	a.addPort(a.disk)
	a.addPort(a.disk)
	s := a.open(a.recovery())
	check.Equal(t, s.Attachment().PathStates[1].Channels, 2)
	d := s.Disks[0]
	w := startWriters(t, d)
	for i, p := range a.ports {
		awaitWrites(t, d, 0, 1)
		p.silent.Store(true)
		await(t, "the loss", func() bool { return s.Attachment().PathStates[i].State != backend.Running })
		awaitWrites(t, d, 1-i)
		p.silent.Store(false)
		awaitStates(t, s, "running running")
	}
	awaitWrites(t, d, 0, 1)
	w.finish(t, a.contents)
}

func TestTwoAddressesOfOnePortDoNotEvictEachOther(t *testing.T) {
	a := newArray(t, 1)
	addr, err := roce.Source(netip.MustParseAddr("127.0.0.1"))
	check.NoError(t, err)
	endpoint, err := roce.Open(addr, roce.Config{})
	check.NoError(t, err)
	a.ports[0].served.Listen(endpoint)
	a.ports = append(a.ports, &port{address: netip.AddrPortFrom(addr, target.DefaultPort).String()})
	s := a.open(a.recovery())
	w := startWriters(t, s.Disks[0])
	awaitWrites(t, s.Disks[0], 0, 1)
	s.CheckPaths(t.Context())
	awaitWrites(t, s.Disks[0], 0, 1)
	w.finish(t, a.contents)
	check.Equal(t, s.Attachment().Reconnects, 0)
}

func TestFailoverPolicyUsesOnePath(t *testing.T) {
	a := newArray(t, 2, "path_policy=failover")
	s := a.open(a.recovery())
	d := s.Disks[0]
	w := startWriters(t, d)
	awaitWrites(t, d, 0)
	w.finish(t, a.contents)
	check.Equal(t, d.IO()[1].Writes, 0)
	check.Equal(t, states(s.Attachment()), "running spare")

	a.disk.SetAccess(1, scsi.AccessStandby)
	w = startWriters(t, d)
	awaitWrites(t, d, 1)
	w.finish(t, a.contents)
	check.Equal(t, states(s.Attachment()), "spare running")
	check.Equal(t, s.Attachment().Address, a.ports[1].address)
}

func TestOnePathMayBeDownForLongerThanTheLimit(t *testing.T) {
	a := newArray(t, 2, "recovery.limit=1ms")
	ro := a.recovery()
	ro.Persist = false
	s := a.open(ro)
	a.ports[1].silent.Store(true)
	awaitStates(t, s, "running unreachable")
	a.ports[1].silent.Store(false)
	awaitStates(t, s, "running running")

	a.ports[0].silent.Store(true)
	a.ports[1].silent.Store(true)
	<-s.Done()
	check.ErrorHas(t, s.Err(), "no path for 1ms")
}

func TestPathThatLosesLargePacketsGetsNoIO(t *testing.T) {
	a := newArray(t, 2)
	a.ports[1].losesLargeIn.Store(true)
	s := a.open(a.recovery())
	check.Equal(t, states(s.Attachment()), "running unreachable")
	wantText(t, s.Attachment().PathStates[1].Reason, "large ones to the target are lost")
	w := startWriters(t, s.Disks[0])
	awaitWrites(t, s.Disks[0], 0)
	a.ports[1].losesLargeIn.Store(false)
	awaitWrites(t, s.Disks[0], 1)
	w.finish(t, a.contents)
}

func TestPathThatRefusedTheFirstLoginIsNoSpare(t *testing.T) {
	a := newArray(t, 2)
	a.ports[0].refuse(srp.RejectChannelLimit)
	check.Equal(t, states(a.open(a.recovery()).Attachment()), "refused running")
}

func TestTargetWithoutFurtherChannelsIsNotBlamed(t *testing.T) {
	a := newArray(t, 2)
	for _, p := range a.ports {
		p.onlyFurther.Store(true)
		p.refuse(srp.RejectMultichannelUnsupported)
	}
	s := a.open(a.recovery())
	s.CheckPaths(t.Context())
	check.Equal(t, states(s.Attachment()), "running spare")
	check.Equal(t, a.ports[1].evicting.Load(), 0)
	a.ports[0].silent.Store(true)
	awaitStates(t, s, "unreachable running")
}

func TestRefusedSessionSaysWhyAndSinceWhen(t *testing.T) {
	a := newArray(t, 2)
	s := a.open(a.recovery())
	a.ports[0].refuse(srp.RejectInsufficientResources)
	a.ports[1].silent.Store(true)
	awaitStates(t, s, "running unreachable")
	awaitLogins := func(n int64) {
		tried := a.ports[0].logins.Load()
		await(t, "more logins", func() bool { return a.ports[0].logins.Load() > tried+n })
	}
	a.ports[0].disconnect()
	awaitLogins(2)
	first := awaitStates(t, s, "paused unreachable")
	awaitLogins(3)
	later := s.Attachment()
	for _, reason := range []string{first.Reason, later.Reason, later.PathStates[0].Reason} {
		wantText(t, reason, "the target port is probably disabled")
	}
	check.That(t, !later.DownSince.IsZero() && later.DownSince.Equal(first.DownSince), "got %v", later.DownSince)
	check.Equal(t, a.logged("refuses logins"), 1)

	a.ports[0].refuse(0)
	await(t, "the return", func() bool { return a.logged("logged in again") == 1 })
	back := s.Attachment()
	check.DeepEqual(t, back.PathStates[0], backend.PathState{State: backend.Running, Reconnects: 1, Channels: 1})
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
	for range 2 { // one goes to each path
		_, err := s.Disks[0].WriteAt(make([]byte, 64<<10), 0)
		check.NoError(t, err)
	}
	await(t, "the diagnosis", func() bool { return a.logged("large ones to the target are lost") == 1 })
	after := s.Attachment()
	check.Equal(t, states(after), "unreachable running")
	check.Equal(t, after.Trouble, "")
}

func TestProbePassesOnAPowerOnOfThePathInUse(t *testing.T) {
	a := newArray(t, 2, "recovery.keepalive=1h", "path_policy=failover")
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
