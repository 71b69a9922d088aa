package target_test

import (
	"bytes"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
)

// host is an initiator whose GUID is also its reservation key.
type host struct {
	channel
	t   *testing.T
	key scsi.ReservationKey
}

func dialHost(t *testing.T, b *testbed.Bed, key scsi.ReservationKey) host {
	t.Helper()
	return host{dialAs(t, b, login.Identity{GUID: mad.GUID(key)}), t, key}
}

// cluster is two hosts that have registered the keys 1 and 2, and a third that has not registered.
type cluster struct {
	bed                     *testbed.Bed
	stored                  func() []byte
	first, second, stranger host
}

// runCluster lets the first host make a reservation of that type, unless it is 0.
func runCluster(t *testing.T, kind scsi.ReservationType, test func(*testing.T, *cluster)) {
	t.Helper()
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		c := &cluster{bed: b, stored: serveSlowly(t, b, target.SeparateTaskSets)}
		c.first, c.second, c.stranger = dialHost(t, b, 1), dialHost(t, b, 2), dialHost(t, b, 3)
		for _, h := range []host{c.first, c.second} {
			check.Equal(t, h.send(scsi.ActionRegister, 0, scsi.ReserveParameters{ActionKey: h.key}).Status, scsi.Good)
		}
		if kind != 0 {
			c.first.must(scsi.ActionReserve, kind, 0)
		}
		test(t, c)
	})
}

func (h host) send(action uint8, kind scsi.ReservationType, p scsi.ReserveParameters) srp.Rsp {
	h.t.Helper()
	return h.run(h.t, 0, scsi.ReserveOut(action, kind), true, p.Append(nil))
}

// do sends PERSISTENT RESERVE OUT with the host's own key.
func (h host) do(action uint8, kind scsi.ReservationType, actionKey scsi.ReservationKey) srp.Rsp {
	h.t.Helper()
	return h.send(action, kind, scsi.ReserveParameters{Key: h.key, ActionKey: actionKey})
}

func (h host) must(action uint8, kind scsi.ReservationType, actionKey scsi.ReservationKey) {
	h.t.Helper()
	check.Equal(h.t, h.do(action, kind, actionKey).Status, scsi.Good)
}

// want checks what READ RESERVATION and READ KEYS report.
func (c *cluster) want(want scsi.Reservation, keys ...scsi.ReservationKey) {
	t := c.stranger.t
	t.Helper()
	var reservation scsi.Reservation
	c.stranger.fetch(t, scsi.ReserveIn(scsi.ActionReadReservation, 64), reservation.Parse)
	check.Equal(t, reservation, want)
	var registered scsi.RegisteredKeys
	c.stranger.fetch(t, scsi.ReserveIn(scsi.ActionReadKeys, 64), registered.Parse)
	check.DeepEqual(t, registered, scsi.RegisteredKeys{Generation: want.Generation, Keys: keys})
}

func TestWhatAReservationForbids(t *testing.T) {
	type rights struct{ read, write bool }
	all, reading, none := rights{true, true}, rights{read: true}, rights{}
	for kind, tc := range map[scsi.ReservationType]struct{ registrant, stranger rights }{
		0:                                   {all, all},
		scsi.WriteExclusive:                 {reading, reading},
		scsi.ExclusiveAccess:                {none, none},
		scsi.WriteExclusiveRegistrantsOnly:  {all, reading},
		scsi.ExclusiveAccessRegistrantsOnly: {all, none},
		scsi.WriteExclusiveAllRegistrants:   {all, reading},
		scsi.ExclusiveAccessAllRegistrants:  {all, none},
	} {
		runCluster(t, kind, func(t *testing.T, c *cluster) {
			for h, may := range map[host]rights{c.first: all, c.second: tc.registrant, c.stranger: tc.stranger} {
				for cdb, allowed := range map[scsi.CDB]bool{
					testUnitReady: true, scsi.Inquiry(64): true, scsi.ReportLUNs(64): true, scsi.ReadCapacity16(): true,
					scsi.ReserveIn(scsi.ActionReportCapabilities, 8): true,

					readBlock: may.read, scsi.ModeSenseCaching(64): may.read,
					writeBlock: may.write, scsi.SyncCache(): may.write, scsi.Unmap(512): may.write,
				} {
					want := scsi.ReservationConflict
					if allowed {
						want = scsi.Good
					}
					got := h.try(t, 0, cdb).Status
					check.That(t, got == want, "type %d, host %d, %v: got %v", kind, h.key, cdb.Opcode(), got)
				}
			}
		})
	}
}

func TestARefusedReserveOutChangesNothing(t *testing.T) {
	const kind = scsi.WriteExclusive
	runCluster(t, kind, func(t *testing.T, c *cluster) {
		for name, rsp := range map[string]srp.Rsp{
			"reserve unregistered":    c.stranger.send(scsi.ActionReserve, kind, scsi.ReserveParameters{}),
			"clear unregistered":      c.stranger.do(scsi.ActionClear, 0, 0),
			"register with a key":     c.stranger.do(scsi.ActionRegister, 0, 3),
			"register without my key": c.first.send(scsi.ActionRegister, 0, scsi.ReserveParameters{ActionKey: 9}),
			"release with their key":  c.second.send(scsi.ActionRelease, kind, scsi.ReserveParameters{Key: 1}),
			"reserve again":           c.second.do(scsi.ActionReserve, kind, 0),
			"change the type":         c.first.do(scsi.ActionReserve, scsi.ExclusiveAccess, 0),
			"preempt an unknown key":  c.second.do(scsi.ActionPreempt, kind, 9),
		} {
			check.That(t, rsp.Status == scsi.ReservationConflict, "%s: got %v", name, rsp.Status)
		}
		const specifyPorts = 0x08
		forOthers := scsi.ReserveParameters{ActionKey: 3, Flags: specifyPorts}
		check.Equal(t, senseOf(t, c.stranger.send(scsi.ActionRegister, 0, forOthers)).Code, scsi.InvalidParameter)
		check.Equal(t, senseOf(t, c.first.do(scsi.ActionRelease, scsi.ExclusiveAccess, 0)).Code, scsi.InvalidRelease)
		check.Equal(t, senseOf(t, c.second.do(scsi.ActionPreempt, kind, 0)).Code, scsi.InvalidParameter)
		check.Equal(t, senseOf(t, c.second.do(scsi.ActionPreempt, 2, 1)).Code, scsi.InvalidField)
		check.Equal(t, senseOf(t, c.first.do(scsi.ActionReserve, 2, 0)).Code, scsi.InvalidField)
		check.Equal(t, senseOf(t, c.first.do(7, kind, 2)).Code, scsi.InvalidField)
		c.first.must(scsi.ActionReserve, kind, 0)
		c.second.must(scsi.ActionRelease, kind, 0)
		c.want(scsi.Reservation{Generation: 2, Type: kind, Key: 1}, 1, 2)
	})
}

func TestHowAReservationEnds(t *testing.T) {
	const (
		plain  = scsi.WriteExclusive
		shared = scsi.WriteExclusiveRegistrantsOnly
		joint  = scsi.WriteExclusiveAllRegistrants
	)
	type keys = []scsi.ReservationKey
	for name, tc := range map[string]struct {
		kind   scsi.ReservationType
		action uint8
		// These are what is left, and what the second host is told.
		reservation scsi.Reservation
		keys        keys
		attention   scsi.SenseCode
	}{
		"release":            {plain, scsi.ActionRelease, scsi.Reservation{Generation: 2}, keys{1, 2}, 0},
		"release, shared":    {shared, scsi.ActionRelease, scsi.Reservation{Generation: 2}, keys{1, 2}, 0x2a04},
		"clear":              {plain, scsi.ActionClear, scsi.Reservation{Generation: 3}, nil, 0x2a03},
		"unregister":         {plain, scsi.ActionRegister, scsi.Reservation{Generation: 3}, keys{2}, 0},
		"unregister, shared": {shared, scsi.ActionRegister, scsi.Reservation{Generation: 3}, keys{2}, 0x2a04},
		"unregister, joint":  {joint, scsi.ActionRegister, scsi.Reservation{Generation: 3, Type: joint}, keys{2}, 0},
		"preempt, joint":     {joint, scsi.ActionPreempt, scsi.Reservation{Generation: 3, Type: joint}, keys{1}, 0x2a05},
	} {
		t.Run(name, func(t *testing.T) {
			runCluster(t, tc.kind, func(t *testing.T, c *cluster) {
				c.first.must(tc.action, tc.kind, 0)
				c.want(tc.reservation, tc.keys...)
				check.Equal(t, c.second.attention(t), tc.attention)
				check.Equal(t, c.first.attention(t), 0)
			})
		})
	}
	runCluster(t, joint, func(_ *testing.T, c *cluster) {
		c.first.must(scsi.ActionRegister, 0, 0)
		c.second.must(scsi.ActionRegister, 0, 0)
		c.want(scsi.Reservation{Generation: 4})
	})
}

func TestAReservationOutlivesItsChannelAndAReset(t *testing.T) {
	runCluster(t, scsi.ExclusiveAccess, func(t *testing.T, c *cluster) {
		check.NoError(t, c.first.Close())
		check.NoError(t, c.stranger.Send((&srp.TskMgmt{Function: srp.LUNReset}).Append(nil), nil))
		<-c.stranger.responses
		check.Equal(t, c.stranger.attention(t), scsi.PowerOnReset)
		again := dialHost(t, c.bed, 1)
		check.Equal(t, again.try(t, 0, writeBlock).Status, scsi.Good)
		newKey := scsi.ReserveParameters{ActionKey: 7}
		check.Equal(t, again.send(scsi.ActionRegisterAndIgnore, 0, newKey).Status, scsi.Good)
		c.want(scsi.Reservation{Generation: 3, Type: scsi.ExclusiveAccess, Key: 7}, 2, 7)
	})
}

func TestEachPortNeedsItsOwnRegistration(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		_, first, second := serveTwoGroups(t, b)
		h := host{first, t, 1}
		h.must(scsi.ActionRegisterAndIgnore, 0, 1)
		h.must(scsi.ActionReserve, scsi.WriteExclusiveRegistrantsOnly, 0)
		check.Equal(t, second.try(t, 0, writeBlock).Status, scsi.ReservationConflict)
		host{second, t, 1}.must(scsi.ActionRegisterAndIgnore, 0, 1)
		check.Equal(t, second.try(t, 0, writeBlock).Status, scsi.Good)
	})
}

func TestPreemptingARegistrantLeavesTheReservation(t *testing.T) {
	runCluster(t, scsi.WriteExclusiveRegistrantsOnly, func(t *testing.T, c *cluster) {
		c.first.must(scsi.ActionPreempt, scsi.ExclusiveAccess, 2)
		c.want(scsi.Reservation{Generation: 3, Type: scsi.WriteExclusiveRegistrantsOnly, Key: 1}, 1)
		check.Equal(t, c.second.attention(t), scsi.RegistrationsPreempted)
		check.Equal(t, c.second.try(t, 0, writeBlock).Status, scsi.ReservationConflict)
	})
}

// The holder has one write that the disk holds, and one that waits for it.
func TestPreemptingTheHolder(t *testing.T) {
	for _, action := range []uint8{scsi.ActionPreempt, scsi.ActionPreemptAndAbort} {
		runCluster(t, scsi.WriteExclusive, func(t *testing.T, c *cluster) {
			aborts := action == scsi.ActionPreemptAndAbort
			want := c.stored()
			copy(want, c.first.startWrite(t, heldTag, 0, false))
			c.first.startWrite(t, 1, 1, true)
			start := time.Now()
			c.second.must(action, scsi.ExclusiveAccess, 1)
			check.Equal(t, time.Since(start) > heldFor/2, aborts)
			c.want(scsi.Reservation{Generation: 3, Type: scsi.ExclusiveAccess, Key: 2}, 2)

			check.Equal(t, (<-c.first.responses).Status, scsi.Good)
			waiting := <-c.first.responses
			if aborts {
				check.Equal(t, waiting.Status, scsi.TaskAborted)
				waiting = c.first.try(t, 0, writeBlock)
			}
			check.Equal(t, senseOf(t, waiting).Code, scsi.RegistrationsPreempted)
			check.Equal(t, c.first.try(t, 0, writeBlock).Status, scsi.ReservationConflict)
			check.That(t, bytes.Equal(c.stored(), want), "a write has landed after the preemption")
		})
	}
}

func (h host) generation() uint32 {
	h.t.Helper()
	var registered scsi.RegisteredKeys
	h.fetch(h.t, scsi.ReserveIn(scsi.ActionReadKeys, 64), registered.Parse)
	return registered.Generation
}

func TestRegisteringOnAllPorts(t *testing.T) {
	type generations struct{ registered, unregistered uint32 }
	for emulate, want := range map[target.Emulation]generations{
		target.Native: {1, 2}, target.SCST: {1, 2}, target.LIO: {2, 2},
	} {
		testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
			disk, first, second := emulateTwoGroups(t, b, emulate, target.DiskOptions{BlockSize: 512})
			h := host{first, t, 1}
			h.send(scsi.ActionRegister, 0, scsi.ReserveParameters{ActionKey: 1, Flags: scsi.RegisterOnAllPorts})
			h.must(scsi.ActionReserve, scsi.WriteExclusiveRegistrantsOnly, 0)
			check.Equal(t, second.try(t, 0, writeBlock).Status, scsi.Good)
			check.Equal(t, h.generation(), want.registered)
			h.send(scsi.ActionRegister, 0, scsi.ReserveParameters{Key: 1, Flags: scsi.RegisterOnAllPorts})
			check.Equal(t, len(disk.Keys()), 0)
			check.Equal(t, h.generation(), want.unregistered)
		})
	}
}

func TestOnlyAPersistentRegistrationSurvivesARestart(t *testing.T) {
	for _, flags := range []uint8{0, scsi.RegisterPersistently} {
		testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
			disk, first, second := serveTwoGroups(t, b)
			h := host{first, t, 1}
			h.send(scsi.ActionRegister, 0, scsi.ReserveParameters{ActionKey: 1, Flags: flags})
			h.must(scsi.ActionReserve, scsi.WriteExclusive, 0)
			var capabilities scsi.ReserveCapabilities
			h.fetch(t, scsi.ReserveIn(scsi.ActionReportCapabilities, 8), capabilities.Parse)
			check.Equal(t, capabilities, scsi.ReserveCapabilities{AllPorts: true, CanPersist: true, Persists: flags != 0})
			disk.Restart()
			check.Equal(t, h.generation(), 0)
			check.Equal(t, second.try(t, 0, writeBlock).Status == scsi.Good, flags == 0)
		})
	}
}

func TestWhichChannelsARegistrationServes(t *testing.T) {
	for _, emulate := range []target.Emulation{target.LIO, target.SCST} {
		testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
			serveSlowly(t, b, emulate)
			h, further := host{dial(t, b), t, 1}, host{dialFurther(t, b, testbed.Entry), t, 1}
			h.attention(t)
			further.attention(t)
			h.must(scsi.ActionRegisterAndIgnore, 0, 1)
			h.must(scsi.ActionReserve, scsi.WriteExclusiveRegistrantsOnly, 0)
			further.must(scsi.ActionRegisterAndIgnore, 0, 1)
			check.Equal(t, further.try(t, 0, writeBlock).Status == scsi.Good, emulate == target.LIO)

			h.startWrite(t, heldTag, 0, false)
			again := dial(t, b)
			again.attention(t)
			check.Equal(t, again.try(t, 0, writeBlock).Status == scsi.Good, emulate == target.LIO)
			time.Sleep(2 * heldFor)
			check.Equal(t, again.try(t, 0, writeBlock).Status, scsi.Good)
		})
	}
}
