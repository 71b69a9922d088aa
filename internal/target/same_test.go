package target_test

import (
	"bytes"
	"testing"

	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

func TestWriteSame(t *testing.T) {
	zeroes, pattern := make([]byte, 512), testbed.Random(512)
	some := scsi.Extent{LBA: 3, Blocks: 10}
	for name, tc := range map[string]struct {
		emulate     target.Emulation
		unsupported bool
		cdb         scsi.CDB
		block       []byte
		refusal     scsi.SenseCode
	}{
		"zeroes":            {cdb: scsi.WriteSame(some, false), block: zeroes},
		"a hole":            {cdb: scsi.WriteSame(some, true), block: zeroes},
		"a pattern":         {cdb: scsi.WriteSame(some, true), block: pattern},
		"zeroes on LIO":     {emulate: target.LIO, cdb: scsi.WriteSame(some, false), block: zeroes},
		"a hole on LIO":     {emulate: target.LIO, cdb: scsi.WriteSame(some, true), block: zeroes, refusal: 0x2000},
		"unsupported":       {unsupported: true, cdb: scsi.WriteSame(some, false), block: zeroes, refusal: 0x2000},
		"no blocks":         {cdb: scsi.WriteSame(scsi.Extent{}, false), block: zeroes, refusal: 0x2400},
		"too many blocks":   {cdb: scsi.WriteSame(scsi.Extent{Blocks: 11}, false), block: zeroes, refusal: 0x2400},
		"half a block":      {cdb: scsi.WriteSame(some, false), block: zeroes[:256], refusal: 0x2400},
		"past the last one": {cdb: scsi.WriteSame(scsi.Extent{LBA: 15, Blocks: 2}, false), block: zeroes, refusal: 0x2100},
	} {
		t.Run(name, func(t *testing.T) {
			testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
				disk, stored := testbed.Disk(t, diskSize, target.DiskOptions{
					BlockSize: 512, NoWriteSame: tc.unsupported, Limits: scsi.BlockLimits{MaxWriteSame: 10},
				})
				b.Serve(target.Config{Emulate: tc.emulate}, disk)
				ch, want := dial(t, b), stored()
				var support scsi.CommandSupport
				ch.fetch(t, scsi.ReportOpcode(scsi.OpWriteSame16), support.Parse)
				check.Equal(t, support, scsi.CommandSupport{Known: true, Supported: !tc.unsupported})

				check.Equal(t, senseOf(t, ch.run(t, 0, tc.cdb, true, tc.block)).Code, tc.refusal)
				if tc.refusal == 0 {
					copy(want[3*512:], bytes.Repeat(tc.block, 10))
				}
				check.That(t, bytes.Equal(stored(), want), "the disk has other data")
			})
		})
	}
}
