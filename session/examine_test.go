package session_test

import (
	"slices"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/lunstat"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/session"
)

// runExamined is run for a recovering session, on a port that has ALUA. The test may change the disk.
func runExamined(t *testing.T, test func(*testing.T, *rig, *target.Disk)) {
	t.Helper()
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		disk, _ := testbed.Disk(t, diskSize, target.DiskOptions{BlockSize: 512})
		disk.Resize(diskSize / 2)
		r := open(t, b, setup{target: target.Config{Controllers: testbed.PortGroup(1, disk)}, recovers: true})
		luns, err := r.LUNs(t.Context())
		check.NoError(t, err)
		r.lun = luns[0]
		r.received()
		test(t, r, disk)
	})
}

func (r *rig) examine(t *testing.T) lunstat.Condition {
	t.Helper()
	found, err := r.Examine(t.Context(), []*session.LUN{r.lun})
	check.NoError(t, err)
	return found.Disks[0]
}

func TestExamineFindsWhatTheTargetDoesNotAnnounce(t *testing.T) {
	for name, tc := range map[string]struct {
		change         func(*target.Disk)
		gone, outdated bool
		err            error
	}{
		"nothing":   {change: func(*target.Disk) {}},
		"unmapped":  {change: func(d *target.Disk) { d.SetMapped(false) }, gone: true},
		"grown":     {change: func(d *target.Disk) { d.Resize(diskSize) }, outdated: true},
		"protected": {change: func(d *target.Disk) { d.SetProtected(true) }, outdated: true},
		"shrunk":    {change: func(d *target.Disk) { d.Resize(512) }, err: lunstat.ErrShrunk},
		"swapped":   {change: (*target.Disk).Rename, err: session.ErrChanged},
	} {
		t.Run(name, func(t *testing.T) {
			runExamined(t, func(t *testing.T, r *rig, disk *target.Disk) {
				before := r.lun.Info()
				tc.change(disk)
				c := r.examine(t)
				check.That(t, c.Gone == tc.gone && c.Outdated == tc.outdated, "got %+v", c)
				check.ErrorIs(t, r.lun.Err(), tc.err)
				check.Equal(t, r.lun.Info(), before)
				check.That(t, !slices.ContainsFunc(r.received(), func(c *command) bool { return c.Out }), "it has written")
			})
		})
	}
}

// Linux's target gives no sign of the swap, so only the look can keep the next write from the other disk.
func TestALUNThatWasSeenGoneIsConfirmedBeforeItsNextWrite(t *testing.T) {
	runExamined(t, func(t *testing.T, r *rig, disk *target.Disk) {
		disk.SetMapped(false)
		r.examine(t)
		disk.Rename()
		disk.SetMapped(true)
		check.ErrorIs(t, r.write(512), session.ErrChanged)
	})
}

func TestExamineReportsALUAAndStaysOnItsPort(t *testing.T) {
	runExamined(t, func(t *testing.T, r *rig, disk *target.Disk) {
		for _, state := range []scsi.AccessState{
			scsi.AccessNonOptimized, scsi.AccessStandby, scsi.AccessUnavailable, scsi.AccessTransitioning,
		} {
			disk.SetAccess(1, state)
			began := time.Now()
			c := r.examine(t)
			check.That(t, !c.Gone && c.Access != nil && *c.Access == state, "state %d gives %+v", state, c)
			check.That(t, time.Since(began) < time.Second, "it has waited for %v", time.Since(began))
		}
		check.Equal(t, r.Stats().Reconnects, 0)
	})
}

func TestOnlyAReservationThatExcludesTheSessionBarsIt(t *testing.T) {
	for kind, want := range map[scsi.ReservationType]lunstat.Barred{
		scsi.WriteExclusive:                 lunstat.BarredWrites,
		scsi.WriteExclusiveRegistrantsOnly:  lunstat.BarredWrites,
		scsi.WriteExclusiveAllRegistrants:   lunstat.BarredWrites,
		scsi.ExclusiveAccess:                lunstat.BarredAll,
		scsi.ExclusiveAccessRegistrantsOnly: lunstat.BarredAll,
	} {
		runExamined(t, func(t *testing.T, r *rig, _ *target.Disk) {
			check.NoError(t, r.write(512))
			release := reserveAs(t, r.bed, otherHost, kind)
			check.Equal(t, r.examine(t).Barred, want)
			wantConflict(t, r.write(512))
			check.Equal(t, r.examine(t).Barred, want)
			release()
			check.Equal(t, r.examine(t).Barred, lunstat.BarredNothing)

			reserveAs(t, r.bed, testbed.Identity, kind)
			check.Equal(t, r.examine(t).Barred, lunstat.BarredNothing)
		})
	}
}

func TestAWriteShowsThatAReservationIsOursWhereTheTargetNamesNoHolder(t *testing.T) {
	runExamined(t, func(t *testing.T, r *rig, _ *target.Disk) {
		r.setFault(func(c *command) bool {
			fullStatus := c.CDB.Opcode() == scsi.OpReserveIn && c.CDB.ServiceAction() == scsi.ActionReadFullStatus
			return fullStatus && c.fail(scsi.IllegalRequest, scsi.InvalidField)
		})
		reserveAs(t, r.bed, testbed.Identity, scsi.WriteExclusive)
		check.Equal(t, r.examine(t).Barred, lunstat.BarredWrites)
		check.NoError(t, r.write(512))
		check.Equal(t, r.examine(t).Barred, lunstat.BarredNothing)
	})
}

func TestATargetWithoutReservationsBarsNothing(t *testing.T) {
	runExamined(t, func(t *testing.T, r *rig, _ *target.Disk) {
		r.setFault(func(c *command) bool {
			return c.CDB.Opcode() == scsi.OpReserveIn && c.fail(scsi.IllegalRequest, scsi.InvalidOpcode)
		})
		c := r.examine(t)
		check.That(t, c.Described && c.Barred == lunstat.BarredNothing, "got %+v", c)
	})
}

func TestBlockingAndStartedRequestsAreCounted(t *testing.T) {
	for _, start := range []bool{false, true} {
		runExamined(t, func(t *testing.T, r *rig, _ *target.Disk) {
			do := func(write bool, n int) (time.Duration, error) {
				began := time.Now()
				_, err := transfer(r.lun, aio.Request{Data: make([]byte, n), Write: write}, start)
				return time.Since(began), err
			}
			r.examine(t)
			check.NoError(t, r.lun.Sync())
			writeTime, err := do(true, 1024)
			check.NoError(t, err)
			r.setFault(first(1, func(c *command) bool { return c.fail(scsi.AbortedCommand, 0) })) // and so repeated
			readTime, err := do(false, 4096)
			check.NoError(t, err)
			r.setFault(func(c *command) bool { return c.fail(scsi.MediumError, scsi.ReadError) })
			_, err = do(false, 512)
			check.ErrorHas(t, err, "READ failed")

			var got lunstat.IO
			r.lun.Collect(&got)
			r.lun.Collect(&got)
			check.That(t, readTime > 0 && writeTime > 0, "the network has no latency")
			check.Equal(t, got, lunstat.IO{
				Reads: 1, ReadBytes: 4096, ReadTime: readTime, Writes: 1, WriteBytes: 1024, WriteTime: writeTime, Errors: 1,
			})
		})
	}
}

func TestACommandThatTimesOutCountsAsAnError(t *testing.T) {
	runExamined(t, func(t *testing.T, r *rig, _ *target.Disk) {
		r.setFault(first(1, hold))
		check.NoError(t, r.read(512))
		var got lunstat.IO
		r.lun.Collect(&got)
		check.That(t, got.Reads == 1 && got.Errors == 1 && got.ReadTime >= time.Minute, "got %+v", got)
	})
}
