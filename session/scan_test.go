package session_test

import (
	"bytes"
	"context"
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
		n := copy(buf, data)
		if err := c.ch.Write(connection.Region(c.Buffers[0]), buf, func(error) {}); err != nil {
			return false
		}
		return c.respond(srp.Rsp{In: srp.Residual(len(buf) - n)})
	}
}

// answerVPD gives a page that body.
func answerVPD(page scsi.Page, body []byte) fault {
	return answer(scsi.InquiryVPD(page, 0), 3, (&scsi.VPD{Page: page, Body: body}).Append(nil))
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
			Number: 1, WWID: disk.WWID(), Vendor: "srpinit", Product: "file",
			Size: diskSize, BlockSize: 4096, MaxTransfer: 1 << 20, Discard: true,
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
		check.That(t, len(luns) == 297 && slices.IsSorted(numbers(luns)) && luns[296].Info().Number == 299,
			"got %v", numbers(luns))
		check.Equal(t, err.Error(), "LUN 1: blocks of 520 bytes are not supported, only powers of two from 512 to 65536\n"+
			"LUN 2: the last block, 18446744073709551615, is beyond 8 EiB")

		luns, err = r.LUNs(t.Context(), 256, 0, 7, 1000)
		check.NoError(t, err)
		check.DeepEqual(t, numbers(luns), []uint64{7, 256})
	})
}

func TestAbsurdLUNListIsRefused(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		absurd := answer(scsi.ReportLUNs(0), 1, []byte{0xff, 0xff, 0xff, 0xf8, 7: 0})
		_, err := open(t, b, setup{fault: absurd}).LUNs(t.Context())
		check.ErrorHas(t, err, "the limit is 16384")
	})
}

func TestOldDisk(t *testing.T) {
	noVPD := func(c *command) bool { return c.CDB[1] == 1 && refuse(scsi.OpInquiry)(c) }
	old := anyOf(noVPD, refuse(scsi.OpServiceActionIn, scsi.OpModeSense6, scsi.OpSyncCache10))
	run(t, setup{fault: old}, func(t *testing.T, r *rig) {
		check.Equal(t, r.lun.Info(), session.Info{
			Vendor: "srpinit", Product: "file", Size: diskSize, BlockSize: 512, MaxTransfer: 1 << 20,
		})
		check.ErrorIs(t, r.lun.Discard(0, 512), errors.ErrUnsupported)
		_, err := r.lun.WriteAtFUA(make([]byte, 512), 0)
		check.ErrorHas(t, err, "SYNCHRONIZE CACHE failed") // it may have a cache, so we cannot promise anything
	})
	writeThrough := answer(scsi.ModeSenseCaching(0), 1, (&scsi.Mode{WriteThrough: true}).Append(nil))
	run(t, setup{fault: anyOf(writeThrough, refuse(scsi.OpSyncCache10))}, func(t *testing.T, r *rig) {
		check.NoError(t, r.lun.Sync())
	})
}

func TestTheDisksOwnLimitsApply(t *testing.T) {
	limits := (&scsi.BlockLimits{MaxTransfer: 8, MaxUnmap: 16, MaxUnmapExtents: 1}).Append(nil)
	long := scsi.AppendNAA(append([]byte{1, 0x13, 0, 255}, make([]byte, 255)...), []byte{0x60, 1})
	run(t, setup{fault: anyOf(
		answerVPD(scsi.PageBlockLimits, limits),
		answerVPD(scsi.PageIdentification, long),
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

// notReady fails commands as a unit in that state does. With capacity set it answers READ CAPACITY, as Linux's does.
func notReady(code scsi.SenseCode, capacity bool) fault {
	return func(c *command) bool {
		switch c.CDB.Opcode() {
		case scsi.OpInquiry, scsi.OpReportLUNs, scsi.OpModeSense6:
			return false
		case scsi.OpServiceActionIn:
			if capacity {
				return false
			}
		}
		return c.fail(scsi.NotReady, code)
	}
}

// openMany logs in to n LUNs with a session that recovers.
func openMany(t *testing.T, b *testbed.Bed, n int, f fault) *rig {
	t.Helper()
	disk, _ := testbed.Disk(t, 512, target.DiskOptions{BlockSize: 512})
	return open(t, b, setup{fault: f, recovers: true}, slices.Repeat([]*target.Disk{disk}, n)...)
}

func TestALUNThatIsNotReadyHidesNoOther(t *testing.T) {
	const (
		unready = 20 // more than are scanned at once
		timeout = 10 * time.Second
	)
	for name, tc := range map[string]struct {
		fault   fault
		standby bool
	}{
		"standby":             {notReady(scsi.ALUAStandby, false), true},
		"standby, as Linux's": {notReady(scsi.ALUAStandby, true), true},
		"unavailable":         {notReady(scsi.ALUAUnavailable, false), true},
		"offline":             {notReady(scsi.ALUAOffline, false), true},
		"transitioning":       {notReady(scsi.ALUATransition, false), false},
		"becoming ready":      {notReady(scsi.BecomingReady, false), false},
	} {
		t.Run(name, func(t *testing.T) {
			testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
				r := openMany(t, b, unready+1, func(c *command) bool { return c.LUN.Number() < unready && tc.fault(c) })
				ctx, cancel := context.WithTimeout(t.Context(), timeout)
				defer cancel()
				start := time.Now()
				luns, err := r.LUNs(ctx)
				check.DeepEqual(t, numbers(luns), []uint64{unready})
				check.That(t, time.Since(start) < timeout*2/3, "the scan took %v", time.Since(start))
				check.Equal(t, errors.Is(err, session.ErrStandby), tc.standby)
				check.Equal(t, check.ErrorAs[*session.CommandError](t, err).SenseKey, uint8(scsi.NotReady))
				failures := check.ErrorAs[joinedError](t, err).Unwrap()
				check.Equal(t, len(failures), unready)
				for i, failure := range failures {
					check.Equal(t, check.ErrorAs[*session.LUNError](t, failure).LUN, uint64(i))
				}

				_, err = r.LUNs(ctx, 0) // a disk is in use, although this scan finds none
				check.ErrorHas(t, err, "LUN 0: ")
				check.NoError(t, <-startWrite(luns[0]))
				check.Equal(t, r.Stats().Reconnects, 0)

				r.setFault(nil)
				luns, err = r.LUNs(t.Context())
				check.NoError(t, err)
				check.Equal(t, len(luns), unready+1)
			})
		})
	}
}

type joinedError interface {
	error
	Unwrap() []error
}

func TestScanWaitsForALUNThatBecomesReady(t *testing.T) {
	const timeout = 10 * time.Second
	for name, tc := range map[string]struct {
		luns  int
		delay time.Duration
		found int
	}{
		"beside another":  {2, timeout / 3, 2},
		"alone, and late": {1, timeout * 9 / 10, 1},
		"alone, too late": {1, 2 * timeout, 0},
	} {
		t.Run(name, func(t *testing.T) {
			testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
				ready := time.Now().Add(tc.delay)
				starting := onLUN(0, notReady(scsi.BecomingReady, false))
				r := openMany(t, b, tc.luns, func(c *command) bool { return time.Now().Before(ready) && starting(c) })
				ctx, cancel := context.WithTimeout(t.Context(), timeout)
				defer cancel()
				luns, err := r.LUNs(ctx)
				check.Equal(t, len(luns), tc.found)
				if tc.found > 0 {
					check.NoError(t, err)
					return
				}
				check.ErrorIs(t, err, context.DeadlineExceeded)
				check.ErrorHas(t, check.ErrorAs[*session.LUNError](t, err), "becoming ready")
			})
		})
	}
}

func TestScanWithoutADeadlineWaitsForOneCommandTimeout(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		starting := notReady(scsi.BecomingReady, false)
		r := openMany(t, b, 20, func(c *command) bool { return c.LUN.Number() > 0 && starting(c) })
		start := time.Now()
		luns, err := r.LUNs(t.Context())
		check.Equal(t, len(luns), 1)
		check.ErrorHas(t, err, "becoming ready")
		check.Equal(t, time.Since(start).Round(10*time.Second), time.Minute)
	})
}

func TestScanLeavesAPortThatServesNoDisk(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		var firstChannel *target.Channel
		standby := notReady(scsi.ALUAStandby, true)
		r := openMany(t, b, 2, func(c *command) bool {
			if firstChannel == nil {
				firstChannel = c.ch
			}
			return (c.ch == firstChannel || c.LUN.Number() == 1) && standby(c)
		})
		luns, err := r.LUNs(t.Context())
		check.DeepEqual(t, numbers(luns), []uint64{0})
		check.Equal(t, check.ErrorAs[*session.LUNError](t, err).LUN, 1)
		check.Equal(t, r.Stats().Reconnects, 1)
	})
}

func TestAScanThatGivesUpClosesNoDiskOfAnother(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		disk, _ := testbed.Disk(t, diskSize, target.DiskOptions{BlockSize: 512})
		holdBarrier := func(c *command) bool { return c.Ordered }
		r := open(t, b, setup{recovers: true, fault: holdBarrier}, disk)
		scan := func(ctx context.Context, done chan<- []*session.LUN) {
			luns, _ := r.LUNs(ctx) // a failure leaves none
			done <- luns
		}
		ctx, cancel := context.WithCancel(t.Context())
		cancelled, other := make(chan []*session.LUN, 1), make(chan []*session.LUN, 1)
		go scan(ctx, cancelled)
		r.received()
		r.setFault(nil)
		go scan(t.Context(), other)
		r.received()
		cancel()
		check.Equal(t, len(<-cancelled), 0)
		luns := <-other
		check.Equal(t, len(luns), 1)
		r.lun = luns[0]
		check.NoError(t, r.write(512))
	})
}
