package disk_test

import (
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

func TestAFlushGoesWhereTheWritesWent(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		for range 2 {
			r.writeMany(r.Disk, 1)
			written := r.byPort(scsi.OpWrite10)
			check.NoError(t, r.Sync())
			check.Equal(t, r.byPort(scsi.OpSyncCache10), written)
		}
		r.writeMany(r.Disk, 2)
		check.NoError(t, r.Sync())
		check.Equal(t, r.byPort(scsi.OpSyncCache10), [2]int{1, 1})
		check.NoError(t, r.Sync())
		check.Equal(t, len(r.received(scsi.OpSyncCache10)), 1)

		r.writeMany(r.Disk, 2)
		r.nexuses[0].Disconnect(errTest)
		time.Sleep(10 * time.Second)
		check.NoError(t, r.Sync())
		flushes := r.byPort(scsi.OpSyncCache10)
		check.That(t, flushes[0] > 0 && flushes[1] > 0, "after a reconnect: %v", flushes)
	})
}

func TestAFlushTakesAnotherPathOnlyIfItsOwnIsOutOfReach(t *testing.T) {
	failing := func(key scsi.SenseKey, code scsi.SenseCode) func(*rig) {
		return func(r *rig) { r.setFault(once(scsi.OpSyncCache10, func(c *command) bool { return c.fail(key, code) })) }
	}
	for name, tc := range map[string]struct {
		change func(*rig)
		works  bool
	}{
		"cut":          {func(r *rig) { r.cut(0) }, true},
		"standby":      {func(r *rig) { r.served[0].SetAccess(1, scsi.AccessStandby) }, true},
		"medium error": {failing(scsi.MediumError, scsi.WriteError), false},
		"no backend":   {failing(scsi.NotReady, scsi.CommunicationFailure), false},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, setup{disk: disk.Config{Policy: disk.Failover}}, func(t *testing.T, r *rig) {
				r.writeMany(r.Disk, 1)
				tc.change(r)
				check.Equal(t, r.Sync() == nil, tc.works)
				check.Equal(t, r.byPort(scsi.OpSyncCache10)[1] > 0, tc.works)
			})
		})
	}
}

// The writes went through the first port, and the second reports a power-on.
func TestAPowerOnCountsUnlessTheWritesOwnPathHasSurvived(t *testing.T) {
	for _, survives := range []bool{true, false} {
		run(t, setup{disk: disk.Config{Policy: disk.Failover}}, func(t *testing.T, r *rig) {
			r.writeMany(r.Disk, 1)
			if !survives {
				r.cut(0) // which nobody has noticed yet
			}
			r.nexuses[1].NoteSense(scsi.LUN{}, scsi.Sense{Key: scsi.UnitAttention, Code: scsi.PowerOn})
			check.Equal(t, r.Sync() == nil, survives)
		})
	}
}

func TestAPowerOnOfEachChannelDoesNotConcernLaterWrites(t *testing.T) {
	before := func(r *rig) {
		told := make(map[*target.Channel]bool)
		r.setFault(func(c *command) bool {
			if told[c.ch] || c.CDB.Opcode() == scsi.OpInquiry {
				return false
			}
			told[c.ch] = true
			return c.fail(scsi.UnitAttention, scsi.PowerOn)
		})
	}
	run(t, setup{channels: 2, before: before}, func(t *testing.T, r *rig) {
		r.writeMany(r.Disk, 2)
		var results []<-chan timed
		for range 8 {
			results = append(results, start(func() error { return read(r.Disk, 0) }))
		}
		for _, done := range results {
			check.NoError(t, (<-done).err)
		}
		check.NoError(t, r.Sync())
	})
}
