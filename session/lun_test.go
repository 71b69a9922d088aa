package session_test

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"sync"
	"syscall"
	"testing"
	"testing/iotest"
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

// Writers own neighbouring ranges that share blocks, on a network that loses, repeats and reorders.
func TestConcurrentIOMatchesAModel(t *testing.T) {
	const writers, share = 8, 200_003
	for seed := range uint64(8) {
		s := setup{
			disk:    target.DiskOptions{BlockSize: []int{512, 4096}[seed%2]},
			target:  target.Config{NoImmediateData: seed%4 > 1, Credits: 8},
			session: session.Config{MaxTransfer: 32 << 10},
		}
		run(t, s, func(t *testing.T, r *rig) {
			model := r.stored()
			r.bed.SetFault(simnet.Chaos(seed, 0.02))
			var wg sync.WaitGroup
			for w := range writers {
				wg.Go(func() {
					random := rand.New(rand.NewPCG(seed, uint64(w)))
					for i := range 24 {
						n := 1 + random.IntN([]int{600, 9000, share}[i%3])
						offset := w*share + []int{0, share - n, random.IntN(share - n + 1)}[random.IntN(3)]
						copy(model[offset:], testbed.Random(n))
						_, writeErr := r.lun.WriteAt(model[offset:offset+n], int64(offset))
						got := make([]byte, n)
						_, readErr := r.lun.ReadAt(got, int64(offset))
						err := errors.Join(writeErr, readErr)
						if err != nil || !bytes.Equal(got, model[offset:offset+n]) {
							t.Errorf("seed %d: %d bytes at %d differ (%v)", seed, n, offset, err)
							return
						}
					}
				})
			}
			wg.Wait()
			check.That(t, bytes.Equal(r.stored(), model), "seed %d: the file differs from the model", seed)
			check.That(t, r.bed.Initiator.Stats().Retransmitted > 0, "seed %d: nothing was lost", seed)
		})
	}
}

func TestEdgesOfTheDisk(t *testing.T) {
	run(t, setup{disk: target.DiskOptions{BlockSize: 4096}}, func(t *testing.T, r *rig) {
		const tail = 300
		check.NoError(t, iotest.TestReader(io.NewSectionReader(r.lun, diskSize-tail, tail), r.stored()[diskSize-tail:]))
		for offset, want := range map[int64]int{diskSize - 3: 3, diskSize: 0, 1 << 62: 0} {
			n, err := r.lun.ReadAt(make([]byte, 8), offset)
			plainEOF := err == io.EOF //nolint:errorlint // callers compare it
			check.That(t, n == want && plainEOF, "at %d: got %d, %v", offset, n, err)
		}
		r.received()
		_, err := r.lun.ReadAt(make([]byte, 8), -1)
		check.ErrorIs(t, err, fs.ErrInvalid)
		for _, offset := range []int64{-1, diskSize - 7, 1<<63 - 1} {
			_, err = r.lun.WriteAt(make([]byte, 8), offset)
			check.ErrorIs(t, err, fs.ErrInvalid)
			check.ErrorIs(t, r.lun.Discard(offset, 8), fs.ErrInvalid)
		}
		check.NoError(t, r.read(0))
		check.NoError(t, r.write(0))
		check.Equal(t, len(r.received()), 0)
	})
}

func TestDescriptorsAndSplitting(t *testing.T) {
	run(t, setup{session: session.Config{MaxTransfer: 64 << 10}}, func(t *testing.T, r *rig) {
		for size, want := range map[int]srp.Format{8192: srp.FormatImmediate, 8192 + 512: srp.FormatDirect} {
			check.NoError(t, r.write(size))
			check.Equal(t, r.received()[0].Format, want)
		}
		r.openWindow(t)
		check.NoError(t, r.read(1<<20))
		check.Equal(t, len(r.received()), 16)
		check.NoError(t, r.lun.Sync())
		check.Equal(t, r.received()[0].Format, srp.FormatNone)
	})
}

func TestFUA(t *testing.T) {
	for noFUA, want := range map[bool][]scsi.Opcode{false: {scsi.OpWrite10}, true: {scsi.OpWrite10, scsi.OpSyncCache10}} {
		run(t, setup{disk: target.DiskOptions{NoFUA: noFUA}}, func(t *testing.T, r *rig) {
			_, err := r.lun.WriteAtFUA(make([]byte, 512), 0)
			check.NoError(t, err)
			got := r.received()
			check.DeepEqual(t, opcodes(got), want)
			check.Equal(t, got[0].CDB.FUA(), !noFUA)
		})
	}
}

func TestDiscardKeepsPartialBlocks(t *testing.T) {
	run(t, setup{disk: target.DiskOptions{BlockSize: 4096}}, func(t *testing.T, r *rig) {
		check.NoError(t, r.lun.Discard(1, 4096))
		check.NoError(t, r.lun.Discard(1, 3*4096))
		got := r.received()
		var list scsi.UnmapList
		check.NoError(t, list.Parse(got[0].iu[68:]))
		check.That(t, len(got) == 1, "%d commands", len(got))
		check.DeepEqual(t, list.Extents, []scsi.Extent{{LBA: 1, Blocks: 2}})
	})
}

func TestReadOnly(t *testing.T) {
	run(t, setup{disk: target.DiskOptions{ReadOnly: true}}, func(t *testing.T, r *rig) {
		check.ErrorIs(t, r.write(512), fs.ErrPermission)
		check.ErrorIs(t, r.lun.Discard(0, 512), fs.ErrPermission)
		check.That(t, r.lun.Info().ReadOnly && len(r.received()) == 0, "the write was sent")
	})
}

func TestGoodIsNotEnough(t *testing.T) {
	moveAndRespond := func(offset, n int, rsp srp.Rsp) fault {
		return func(c *command) bool {
			region := connection.Region(c.Buffers[0])
			region.Addr += uint64(offset)
			move := c.ch.Write
			if c.Out {
				move = c.ch.Read
			}
			return move(region, make([]byte, n), func(error) { c.respond(rsp) }) == nil
		}
	}
	const size = 16 << 10
	run(t, setup{}, func(t *testing.T, r *rig) {
		for name, f := range map[string]fault{
			"underrun":     moveAndRespond(0, size, srp.Rsp{In: 512, Out: 512}),
			"overrun":      moveAndRespond(0, size, srp.Rsp{In: -512, Out: -512}),
			"no data":      moveAndRespond(0, 0, srp.Rsp{}),
			"missing tail": moveAndRespond(0, size-1, srp.Rsp{}),
			"missing head": moveAndRespond(1, size-1, srp.Rsp{}),
		} {
			r.setFault(f)
			readErr := r.read(size)
			writeErr := r.write(size)
			check.That(t, errors.Is(readErr, io.ErrUnexpectedEOF) && errors.Is(writeErr, io.ErrShortWrite),
				"%s: got %v and %v", name, readErr, writeErr)
		}
		r.setFault(moveAndRespond(0, size, srp.Rsp{HasCode: true, Code: srp.ResponseInvalidFields}))
		check.ErrorHas(t, r.read(size), "response code 2")
		recovered := []byte{0x72, byte(scsi.RecoveredError), 0, 0}
		r.setFault(moveAndRespond(0, size, srp.Rsp{Status: scsi.CheckCondition, Sense: recovered}))
		check.NoError(t, r.read(size))
		check.NoError(t, r.write(size))
	})
}

func TestWhichFailuresAreRetried(t *testing.T) {
	status := func(s scsi.Status, sense ...byte) fault {
		return func(c *command) bool { return c.respond(srp.Rsp{Status: s, Sense: sense}) }
	}
	sense := func(key scsi.SenseKey, code scsi.SenseCode) fault {
		return func(c *command) bool { return c.fail(key, code) }
	}
	for want, tc := range map[string]struct {
		fault   fault
		retried bool
		is      error
	}{
		"BUSY":                             {status(scsi.Busy), true, nil},
		"TASK SET FULL":                    {status(scsi.TaskSetFull), true, nil},
		"TASK ABORTED":                     {status(scsi.TaskAborted), true, nil},
		"UNIT ATTENTION, 29/00":            {sense(scsi.UnitAttention, scsi.PowerOnReset), true, nil},
		"NOT READY, 04/0a":                 {sense(scsi.NotReady, scsi.ALUATransition), true, nil},
		"NOT READY, 08/00":                 {sense(scsi.NotReady, scsi.CommunicationFailure), false, nil},
		"RESERVATION CONFLICT":             {status(scsi.ReservationConflict), false, nil},
		"NO SENSE":                         {status(scsi.CheckCondition), false, nil},
		"RECOVERED ERROR":                  {status(scsi.CheckCondition, 0x73, 1, 0, 0), false, nil}, // deferred
		"MEDIUM ERROR, 0c/00 (write error": {sense(scsi.MediumError, scsi.WriteError), false, nil},
		"write protected":                  {sense(scsi.DataProtect, scsi.WriteProtected), false, fs.ErrPermission},
		"out of space":                     {sense(scsi.DataProtect, scsi.OutOfSpace), false, syscall.ENOSPC},
	} {
		t.Run(want, func(t *testing.T) {
			run(t, setup{}, func(t *testing.T, r *rig) {
				r.setFault(first(3, tc.fault))
				check.Equal(t, r.write(512) == nil, tc.retried)

				r.setFault(first(1<<30, tc.fault))
				start := time.Now()
				err := r.write(512)
				check.ErrorHas(t, check.ErrorAs[*session.CommandError](t, err), want)
				check.That(t, time.Since(start) < 61*time.Second && r.Err() == nil,
					"gave up after %v with %v", time.Since(start), r.Err())
				for _, kind := range []error{fs.ErrPermission, syscall.ENOSPC} {
					check.Equal(t, errors.Is(err, kind), errors.Is(tc.is, kind))
				}
			})
		})
	}
}

func TestAnotherDiskAfterAnAttentionIsRefused(t *testing.T) {
	for name, swap := range map[string]fault{
		"WWID":       otherWWID(),
		"shrunk":     answer(scsi.ReadCapacity16(), 2, (&scsi.Capacity{LastLBA: 9, BlockSize: 512}).Append(nil)),
		"block size": answer(scsi.ReadCapacity16(), 2, (&scsi.Capacity{LastLBA: diskSize, BlockSize: 4096}).Append(nil)),
	} {
		for _, async := range []bool{false, true} {
			run(t, setup{}, func(t *testing.T, r *rig) {
				before := r.stored()
				attention := first(1, func(c *command) bool { return !async && c.fail(scsi.UnitAttention, scsi.LUNsChanged) })
				r.setFault(func(c *command) bool { return attention(c) || swap(c) })
				if async {
					r.send(t, (&srp.AERReq{}).Append(nil))
					testbed.Settle()
				}
				check.ErrorIs(t, r.write(512), session.ErrChanged)
				r.setFault(nil)
				check.ErrorIs(t, r.write(512), session.ErrChanged)
				check.That(t, bytes.Equal(r.stored(), before), "%s: a write got through", name)
			})
		}
	}
}

func TestNoWriteFollowsASignOfASwap(t *testing.T) {
	swapped := answer(scsi.ReadCapacity16(), 2, (&scsi.Capacity{LastLBA: 9, BlockSize: 512}).Append(nil))
	for _, sign := range []scsi.Sense{
		{Key: scsi.UnitAttention, Code: scsi.LUNsChanged},
		{Key: scsi.IllegalRequest, Code: scsi.LUNNotSupported},
	} {
		run(t, setup{session: session.Config{QueueDepth: 1}}, func(t *testing.T, r *rig) {
			before, errs := r.stored(), make(chan error)
			r.setFault(anyOf(first(1, hold), swapped))
			for range 5 { // four of them wait for the only slot
				go func() { errs <- r.write(512) }()
			}
			r.received()[0].fail(sign.Key, sign.Code)
			for range 5 {
				check.That(t, <-errs != nil, "%v: a write succeeded", sign)
			}
			check.That(t, bytes.Equal(r.stored(), before), "%v: a write got through", sign)
		})
	}
}

func TestSyncRemembersALostWrite(t *testing.T) {
	deferred := (&scsi.Sense{Key: scsi.MediumError, Code: scsi.WriteError, Deferred: true}).Append(nil)
	for _, async := range []bool{false, true} {
		run(t, setup{}, func(t *testing.T, r *rig) {
			check.NoError(t, r.write(512))
			if async {
				r.send(t, (&srp.AERReq{Sense: deferred}).Append(nil))
			} else {
				rsp := srp.Rsp{Status: scsi.CheckCondition, Sense: deferred}
				r.setFault(first(1, func(c *command) bool { return c.respond(rsp) }))
				check.ErrorHas(t, r.read(512), "MEDIUM ERROR")
			}
			for range 2 {
				check.ErrorHas(t, r.lun.Sync(), "lost an earlier write")
			}
		})
	}
}

func TestTwoScansShareOneBlockSafely(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		again, err := r.LUNs(t.Context())
		check.NoError(t, err)
		errs := make(chan error)
		for i, l := range []*session.LUN{r.lun, again[0]} {
			go func() {
				_, err := l.WriteAt([]byte("word"), int64(4*i))
				errs <- err
			}()
		}
		check.NoError(t, errors.Join(<-errs, <-errs))
		check.Equal(t, string(r.stored()[:8]), "wordword")
	})
}

// otherWWID gives the disk another name.
func otherWWID() fault {
	return answerVPD(scsi.PageIdentification, scsi.AppendNAA(nil, []byte("another!")))
}

// scanOne returns the only disk.
func (r *rig) scanOne(t *testing.T) *session.LUN {
	t.Helper()
	luns, err := r.LUNs(t.Context())
	check.NoError(t, err)
	return luns[0]
}

func TestALostWriteBelongsToItsDisk(t *testing.T) {
	for name, report := range map[string]scsi.Sense{
		"deferred error": {Key: scsi.MediumError, Code: scsi.WriteError, Deferred: true},
		"power-on":       {Key: scsi.UnitAttention, Code: scsi.PowerOn},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, setup{}, func(t *testing.T, r *rig) {
				loseWrites := func() {
					r.send(t, (&srp.AERReq{Sense: report.Append(nil)}).Append(nil))
					testbed.Settle()
				}
				check.NoError(t, r.write(512))
				loseWrites()
				check.ErrorHas(t, r.scanOne(t).Sync(), "lost an earlier write")

				r.setFault(otherWWID())
				second := r.scanOne(t)
				check.NoError(t, <-startWrite(second))
				check.NoError(t, second.Sync())
				check.NoError(t, <-startWrite(second))
				loseWrites()
				check.ErrorHas(t, second.Sync(), "lost an earlier write")

				r.setFault(nil) // the first disk is back
				check.ErrorHas(t, r.scanOne(t).Sync(), "lost an earlier write")
			})
		})
	}
}

func TestAScanThatFindsAnotherDiskEndsTheOldOne(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		r.setFault(otherWWID()) // with no unit attention, as on Linux's target
		r.scanOne(t)
		check.ErrorIs(t, r.write(512), session.ErrChanged)
	})
}
