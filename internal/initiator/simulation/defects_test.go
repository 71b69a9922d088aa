package simulation

import (
	"errors"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/volatile"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// The offsets in SRP_CMD.
const attributeOffset, cdbOffset = 29, 32

// onSecondPort returns a defect of one command on that port. It shows only if the host uses more than one path.
func onSecondPort(op scsi.Opcode, defect func(*command, *scsi.CDB) (answered bool)) defects {
	return defects{target: func(c *command) bool {
		return c.port == 1 && c.CDB.Opcode() == op && defect(c, (*scsi.CDB)(c.iu[cdbOffset:]))
	}}
}

func ignoreOrdered(c *command) bool {
	c.iu[attributeOffset] = 0
	return false
}

func hastyLogSelect(c *command) bool {
	refusal := &scsi.Sense{Key: scsi.IllegalRequest, Code: scsi.InvalidField}
	return c.CDB.Opcode() == scsi.OpLogSelect && c.respond(scsi.CheckCondition, refusal)
}

func skip(c *command, _ *scsi.CDB) bool { return c.respond(scsi.Good, nil) }

func dropFUA(_ *command, cdb *scsi.CDB) bool {
	*cdb = scsi.Write(cdb.Extent(), false)
	return false
}

func misplace(_ *command, cdb *scsi.CDB) bool {
	cdb[5] ^= sharedStart / volatile.BlockSize
	return false
}

func TestSimulationNoticesDefects(t *testing.T) {
	const tries = 500
	for name, tc := range map[string]struct {
		scenario scenario
		defects  defects
		want     error
	}{
		"ORDERED does not wait":              {lio, defects{target: ignoreOrdered}, errStale},
		"LOG SELECT does not wait":           {scst, defects{target: hastyLogSelect}, errStale},
		"packets outlive the wait":           {lio, defects{noWait: true}, errStale},
		"a successor knows of no doubt":      {noBarrier, defects{noDoubt: true}, errStale},
		"one port skips flushes":             {lio, onSecondPort(scsi.OpSyncCache10, skip), errNotDurable},
		"one port drops FUA":                 {lio, onSecondPort(scsi.OpWrite10, dropFUA), errNotDurable},
		"one port skips WRITE SAME":          {lio, onSecondPort(scsi.OpWriteSame16, skip), errStale},
		"one port misplaces writes":          {lio, onSecondPort(scsi.OpWrite10, misplace), errMisplaced},
		"one port misplaces reads":           {lio, onSecondPort(scsi.OpRead10, misplace), errMisplaced},
		"one path leads to a clone":          {lio, defects{clone: true}, errWrongDisk},
		"a fenced host registers once again": {inCluster(lio), defects{blindRegistration: true}, errNotFenced},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			tc.scenario.defects = tc.defects
			for seed := range uint64(tries) {
				_, verdict := simulate(t, seed, tc.scenario, new(counts))
				if errors.Is(verdict, tc.want) {
					t.Logf("seed %d: %v", seed, verdict)
					return
				}
			}
			t.Errorf("none of %d schedules found that %v", tries, tc.want)
		})
	}
}
