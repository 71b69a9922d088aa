package session_test

import (
	"bytes"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/simnet"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/session"
)

// answer gives data to every command whose CDB begins with the first n bytes of cdb.
// Like Linux's target, it fills the rest of the buffer with leftovers.
func answer(cdb scsi.CDB, n int, data []byte) fault {
	return func(c *command) bool {
		if !bytes.Equal(c.CDB[:n], cdb[:n]) {
			return false
		}
		buf := bytes.Repeat([]byte{0xee}, int(c.DataLen()))
		residual := srp.Residual(len(buf) - copy(buf, data))
		return c.ch.Write(connection.Region(c.Buffers[0]), buf, func(error) {}) == nil && c.respond(srp.Rsp{In: residual})
	}
}

func anyOf(faults ...fault) fault {
	return func(c *command) bool { return slices.ContainsFunc(faults, func(f fault) bool { return f(c) }) }
}

func onLUN(n uint64, f fault) fault {
	return func(c *command) bool { return c.LUN.Number() == n && f(c) }
}

func refuse(ops ...scsi.Opcode) fault {
	return func(c *command) bool {
		return slices.Contains(ops, c.CDB.Opcode()) && c.fail(scsi.IllegalRequest, scsi.InvalidOpcode)
	}
}

func numbers(luns []*session.LUN) (n []uint64) {
	for _, l := range luns {
		n = append(n, l.Info().Number)
	}
	return n
}

func TestInfo(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		disk, _ := testbed.Disk(t, diskSize, target.DiskOptions{BlockSize: 4096})
		luns, err := open(t, b, setup{}, nil, disk).LUNs(t.Context())
		check.NoError(t, err)
		check.Equal(t, luns[0].Info(), session.Info{
			Number: 1, WWID: disk.WWID(), Vendor: "srpinit", Product: "file", Size: diskSize, BlockSize: 4096, MaxTransfer: 1 << 20, Discard: true,
		})
	})
}

func TestManyLUNsOfWhichSomeAreNoUse(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		disk, _ := testbed.Disk(t, 512, target.DiskOptions{BlockSize: 512})
		r := open(t, b, setup{fault: anyOf(
			onLUN(0, answer(scsi.Inquiry(0), 2, (&scsi.InquiryData{Peripheral: 0x0c}).Append(nil))), // a controller
			onLUN(1, answer(scsi.ReadCapacity16(), 2, (&scsi.Capacity{BlockSize: 520}).Append(nil))),
			onLUN(2, answer(scsi.ReadCapacity16(), 2, (&scsi.Capacity{LastLBA: 1<<64 - 1, BlockSize: 512}).Append(nil))),
		)}, slices.Repeat([]*target.Disk{disk}, 300)...)
		luns, err := r.LUNs(t.Context())
		check.That(t, len(luns) == 297 && slices.IsSorted(numbers(luns)) && luns[296].Info().Number == 299, "got %v", numbers(luns))
		check.Equal(t, err.Error(), "LUN 1: blocks of 520 bytes are not supported, only powers of two from 512 to 65536\n"+
			"LUN 2: the last block, 18446744073709551615, is beyond 8 EiB")

		luns, err = r.LUNs(t.Context(), 256, 0, 7, 1000)
		check.NoError(t, err)
		check.DeepEqual(t, numbers(luns), []uint64{7, 256})
	})
}

func TestAbsurdLUNListIsRefused(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		_, err := open(t, b, setup{fault: answer(scsi.ReportLUNs(0), 1, []byte{0xff, 0xff, 0xff, 0xf8, 7: 0})}).LUNs(t.Context())
		check.ErrorHas(t, err, "the limit is 16384")
	})
}

func TestOldDisk(t *testing.T) {
	noVPD := func(c *command) bool { return c.CDB[1] == 1 && refuse(scsi.OpInquiry)(c) }
	run(t, setup{fault: anyOf(noVPD, refuse(scsi.OpServiceActionIn, scsi.OpModeSense6, scsi.OpSyncCache10))}, func(t *testing.T, r *rig) {
		check.Equal(t, r.lun.Info(), session.Info{Vendor: "srpinit", Product: "file", Size: diskSize, BlockSize: 512, MaxTransfer: 1 << 20})
		check.ErrorIs(t, r.lun.Discard(0, 512), errors.ErrUnsupported)
		_, err := r.lun.WriteAtFUA(make([]byte, 512), 0)
		check.ErrorHas(t, err, "SYNCHRONIZE CACHE failed") // it may have a cache, so we cannot promise anything
	})
	writeThrough := answer(scsi.ModeSenseCaching(0), 1, (&scsi.Mode{WriteThrough: true}).Append(nil))
	run(t, setup{fault: anyOf(writeThrough, refuse(scsi.OpSyncCache10))}, func(t *testing.T, r *rig) { check.NoError(t, r.lun.Sync()) })
}

func TestTheDisksOwnLimitsApply(t *testing.T) {
	limits := (&scsi.BlockLimits{MaxTransfer: 8, MaxUnmap: 16, MaxUnmapExtents: 1}).Append(nil)
	long := scsi.AppendNAA(append([]byte{1, 0x13, 0, 255}, make([]byte, 255)...), []byte{0x60, 1})
	run(t, setup{fault: anyOf(
		answer(scsi.InquiryVPD(scsi.PageBlockLimits, 0), 3, (&scsi.VPD{Page: scsi.PageBlockLimits, Body: limits}).Append(nil)),
		answer(scsi.InquiryVPD(scsi.PageIdentification, 0), 3, (&scsi.VPD{Page: scsi.PageIdentification, Body: long}).Append(nil)),
	)}, func(t *testing.T, r *rig) {
		check.Equal(t, r.lun.Info().WWID, "naa.6001")
		check.NoError(t, r.read(33*512))
		check.Equal(t, len(r.received()), 5)
		check.NoError(t, r.lun.Discard(0, 33*512))
		check.Equal(t, len(r.received()), 3)
	})
}

// Whatever a target says about itself, the scan ends, and what it returns can be used.
func FuzzScan(f *testing.F) {
	f.Add(uint8(0), []byte{0, 0, 0, 8, 15: 0})
	f.Add(uint8(3), (&scsi.Capacity{LastLBA: 7, BlockSize: 4096}).Append(nil))
	f.Fuzz(func(t *testing.T, which uint8, data []byte) {
		testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
			disk, _ := testbed.Disk(t, 8192, target.DiskOptions{BlockSize: 512})
			turn := int(which % 8)
			luns, _ := open(t, b, setup{fault: func(c *command) bool {
				turn--
				return turn == -1 && answer(c.CDB, 0, data)(c)
			}}, disk).LUNs(t.Context())
			for _, l := range luns {
				info := l.Info()
				check.That(t, info.Size > 0 && info.MaxTransfer >= info.BlockSize && info.BlockSize >= 512, "got %+v", info)
				_, _ = l.ReadAt(make([]byte, 700), info.Size-700)
			}
		})
	})
}

func TestOneAttentionOnEachOfManyLUNsFailsNothing(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		disk, _ := testbed.Disk(t, 512, target.DiskOptions{BlockSize: 512})
		r := open(t, b, setup{}, slices.Repeat([]*target.Disk{disk}, 100)...)
		luns, err := r.LUNs(t.Context())
		check.NoError(t, err)
		told, errs := make(map[scsi.LUN]bool), make(chan error, len(luns))
		r.setFault(func(c *command) bool {
			if told[c.LUN] || c.CDB.Opcode() == scsi.OpInquiry {
				return false
			}
			told[c.LUN] = true
			return c.fail(scsi.UnitAttention, scsi.PowerOnReset)
		})
		for _, l := range luns {
			go func() {
				_, err := l.ReadAt(make([]byte, 512), 0)
				errs <- err
			}()
			time.Sleep(2 * simnet.Latency)
		}
		for range luns {
			check.NoError(t, <-errs)
		}
	})
}
