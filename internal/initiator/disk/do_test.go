package disk_test

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

func cdb(c scsi.CDB) []byte { return c[:] }

func TestDoReturnsWhatTheTargetSays(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		do := func(c disk.Command) disk.Result {
			t.Helper()
			result, err := r.Do(t.Context(), c)
			check.NoError(t, err)
			return result
		}
		in := bytes.Repeat([]byte{0xee}, 100)
		check.DeepEqual(t, do(disk.Command{CDB: cdb(scsi.ReadCapacity16()), In: in}), disk.Result{Residual: 68})
		check.That(t, in[10] == blockSize>>8 && in[32] == 0xee, "got %x", in)

		for _, rsp := range []srp.Rsp{
			{Status: scsi.Busy},
			{Status: scsi.ReservationConflict},
			{Status: scsi.CheckCondition, Sense: []byte{0x72, byte(scsi.UnitAttention), 0x2a, 5, 0, 0, 0, 2, 0xab, 0xcd}},
		} {
			r.setFault(once(0x7f, func(c *command) bool { return c.respond(rsp) }))
			long := append(cdb(scsi.CDB{0x7f}), 1, 2, 3, 4, 5)
			check.DeepEqual(t, do(disk.Command{CDB: long}), disk.Result{Status: uint8(rsp.Status), Sense: rsp.Sense})
			check.DeepEqual(t, r.received(0x7f)[0].ExtraCDB, []byte{1, 2, 3, 4, 5, 0, 0, 0})
		}
		for c, want := range map[*disk.Command]error{
			{}: fs.ErrInvalid, {CDB: make([]byte, 261)}: fs.ErrInvalid, {CDB: in[:6], In: in, Out: in}: errors.ErrUnsupported,
		} {
			_, err := r.Do(t.Context(), *c)
			check.ErrorIs(t, err, want)
		}
	})
}

func TestDoRepeatsOnlyWhatIsIdempotent(t *testing.T) {
	for _, idempotent := range []bool{false, true} {
		run(t, setup{}, func(t *testing.T, r *rig) {
			r.delay = heldFor
			c := disk.Command{CDB: cdb(scsi.Write(scsi.Extent{Blocks: 1}, false)), Out: older, Idempotent: idempotent}
			done := start(func() error {
				_, err := r.Do(t.Context(), c)
				return err
			})
			r.cut(r.received(scsi.OpWrite10)[0].port())
			err := (<-done).err
			check.That(t, idempotent && err == nil || !idempotent && errors.Is(err, disk.ErrUnknownOutcome), "got %v", err)
			check.Equal(t, len(r.received(scsi.OpWrite10)) == 1, idempotent)
			r.wantNewerToStay()
		})
	}
}

func rawRead(ctx context.Context, d *disk.Disk) ([]byte, error) {
	in := make([]byte, blockSize)
	_, err := d.Do(ctx, disk.Command{CDB: cdb(scsi.Read(scsi.Extent{Blocks: 1})), In: in})
	return in, err
}

func rawWrite(ctx context.Context, d *disk.Disk, data []byte) error {
	_, err := d.Do(ctx, disk.Command{CDB: cdb(scsi.Write(scsi.Extent{Blocks: 1}, false)), Out: data})
	return err
}

func TestAReadShowsWhatBecameOfAnUnknownOutcome(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		r.delay = heldFor
		done := start(func() error { return rawWrite(t.Context(), r.Disk, older) })
		r.cut(r.received(scsi.OpWrite10)[0].port())
		check.ErrorIs(t, (<-done).err, disk.ErrUnknownOutcome)

		inquiry := <-start(func() error {
			_, err := r.Do(t.Context(), disk.Command{CDB: cdb(scsi.Inquiry(36)), In: make([]byte, 36)})
			return err
		})
		check.That(t, inquiry.err == nil && inquiry.took < time.Second/10, "INQUIRY: %+v", inquiry)
		seen, err := rawRead(t.Context(), r.Disk)
		check.NoError(t, err)
		time.Sleep(2 * heldFor)
		check.That(t, bytes.HasPrefix(r.stored(), seen), "the block has changed since it was read")
	})
}

func TestAPartialWriteDoesNotUndoDo(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		r.delay = heldFor
		partial := start(func() error { return write(r.Disk, newer[:1], 0) })
		r.received(0)
		check.NoError(t, rawWrite(t.Context(), r.Disk, newer))
		check.NoError(t, (<-partial).err)
		check.That(t, bytes.HasPrefix(r.stored(), newer), "the block has its old bytes again")
	})
}

func TestDoTakesNoSuccessFromAnotherDisk(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		r.setFault(once(scsi.OpRead10, func(c *command) bool { // another command collects the unit attention
			r.served[0].Rename()
			r.nexuses[c.port()].NoteSense(c.LUN, scsi.Sense{Key: scsi.UnitAttention, Code: scsi.LUNsChanged})
			return c.respond(srp.Rsp{})
		}))
		_, err := rawRead(t.Context(), r.Disk)
		check.ErrorIs(t, err, disk.ErrUnknownOutcome)
	})
}

func TestDoHasItsOwnTimeout(t *testing.T) {
	for _, timeout := range []time.Duration{time.Second, time.Hour} {
		run(t, setup{}, func(t *testing.T, r *rig) {
			r.setFault(once(scsi.OpInquiry, swallow))
			result := <-start(func() error {
				_, err := r.Do(t.Context(), disk.Command{CDB: cdb(scsi.Inquiry(36)), In: make([]byte, 36), Timeout: timeout})
				return err
			})
			check.That(t, errors.Is(result.err, disk.ErrUnknownOutcome) && result.took.Round(time.Second) == timeout,
				"got %+v", result)
		})
	}
}

// stalling is a context that holds its caller up between the admission of a command and its sending.
type stalling struct {
	context.Context //nolint:containedctx // it is one
	done            chan struct{}
}

func (s stalling) Done() <-chan struct{} { return s.done }

func (stalling) AfterFunc(func()) (stop func() bool) {
	return func() bool {
		time.Sleep(2 * time.Second)
		return true
	}
}

func TestAnAbortDoesNotOvertakeItsCommand(t *testing.T) {
	run(t, setup{target: target.Config{Emulate: target.SeparateTaskSets}}, func(t *testing.T, r *rig) {
		r.delay = 3 * time.Second
		c := disk.Command{CDB: cdb(scsi.Write(scsi.Extent{Blocks: 1}, false)), Out: older, Timeout: time.Second}
		_, _ = r.Do(stalling{t.Context(), make(chan struct{})}, c) // it may run or be aborted
		check.Equal(t, r.nexuses[0].Stats().Aborts+r.nexuses[1].Stats().Aborts, 1)
		port := r.received(scsi.OpWrite10)[0].port()
		drained, cancel := context.WithCancel(t.Context())
		cancel()
		check.NoError(t, r.Paths()[port].Drain(drained)) // so that the next write does not queue behind it
		r.wantNewerToStay()
	})
}

func TestAnAbandonedDoLeavesItsBufferAlone(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		r.setFault(once(scsi.OpInquiry, swallow))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		in := make([]byte, 36)
		_, err := r.Do(ctx, disk.Command{CDB: cdb(scsi.Inquiry(36)), In: in})
		check.ErrorIs(t, err, context.DeadlineExceeded)
		held := r.received(scsi.OpInquiry)[0]
		held.ch.Execute(held.iu)
		r.received(0)
		check.DeepEqual(t, in, make([]byte, 36))
	})
}

func TestALostReservationCommandDoesNotOutliveItsCall(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		r.cut(0)
		c := disk.Command{CDB: cdb(scsi.ReserveOut(scsi.ActionRegisterAndIgnore, 0)), Out: make([]byte, 24)}
		do := func() error {
			_, err := r.Paths()[0].Do(t.Context(), c)
			return err
		}
		result := <-start(do)
		check.That(t, errors.Is(result.err, disk.ErrUnknownOutcome) && result.took > 3500*time.Millisecond,
			"got %+v", result)
		check.ErrorIs(t, do(), disk.ErrPathDown)
	})
}

func TestWriteZeroes(t *testing.T) {
	limits := scsi.BlockLimits{MaxWriteSame: 100}
	for name, tc := range map[string]struct {
		options  target.DiskOptions
		refuse   bool
		commands int
	}{
		"by the disk":      {options: target.DiskOptions{Limits: limits}, commands: 3},
		"unknown":          {options: target.DiskOptions{NoWriteSame: true}},
		"stated, not done": {refuse: true, commands: 1},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, setup{options: tc.options, disk: disk.Config{MaxTransfer: 32 << 10}}, func(t *testing.T, r *rig) {
				if tc.refuse {
					r.setFault(once(scsi.OpWriteSame16, func(c *command) bool {
						return c.fail(scsi.IllegalRequest, scsi.InvalidOpcode)
					}))
				}
				want := r.stored()
				for _, span := range [][2]int64{{700, 250 * blockSize}, {diskSize - 9, 5}, {300_000, 0}} {
					check.NoError(t, r.WriteZeroes(span[0], span[1], true))
					clear(want[span[0]:][:span[1]])
				}
				check.That(t, bytes.Equal(r.stored(), want), "the data differs")
				check.Equal(t, len(r.received(scsi.OpWriteSame16)), tc.commands)
				check.Equal(t, r.Limits().WriteZeroes, tc.commands > 1)
				check.ErrorIs(t, r.WriteZeroes(diskSize, 1, false), fs.ErrInvalid)
			})
		})
	}
}

func TestAnImpossibleOptimalTransferIsNotReported(t *testing.T) {
	for limits, want := range map[scsi.BlockLimits]int{
		{OptimalTransfer: 64}:                  64 * blockSize,
		{OptimalTransfer: 64, MaxTransfer: 64}: 64 * blockSize,
		{OptimalTransfer: 64, MaxTransfer: 32}: 0,
	} {
		run(t, setup{options: target.DiskOptions{Limits: limits}}, func(t *testing.T, r *rig) {
			check.Equal(t, r.Limits().OptimalTransfer, want)
		})
	}
}
