package session_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

// further returns another channel with the rig's port IDs.
func (r *rig) further(t *testing.T) *login.Conn {
	t.Helper()
	cfg := login.Config{Multichannel: true}
	conn, err := login.Dial(t.Context(), r.bed.Initiator.CM(), testbed.Identity, testbed.Entry, cfg)
	check.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// startHeld starts a call whose READ or WRITE the target holds, and returns that command.
func (r *rig) startHeld(call func(n int) error) (held *command, done <-chan error) {
	r.setFault(first(1, hold))
	result := make(chan error, 1)
	go func() { result <- call(512) }()
	return r.received()[0], result
}

func commitNothing() error { return nil }

func TestMoveNeedsNoBarrier(t *testing.T) {
	run(t, setup{target: separate, recovers: true}, func(t *testing.T, r *rig) {
		conn := r.further(t)
		held, written := r.startHeld(r.write)
		moved := make(chan error, 1)
		go func() { moved <- r.Move(t.Context(), conn, commitNothing) }()
		time.Sleep(time.Second)
		later := make(chan error, 1)
		go func() {
			_, err := r.lun.WriteAt(newer, 0)
			later <- err
		}()
		check.DeepEqual(t, opcodes(r.received()), []scsi.Opcode{scsi.OpSyncCache10})
		check.Equal(t, len(moved), 0)

		held.execute()
		check.NoError(t, errors.Join(<-written, <-moved, <-later, r.lun.WriteErr()))
		check.That(t, bytes.HasPrefix(r.stored(), newer), "the later write is not on the disk")
		commands := r.received()
		check.That(t, slices.Contains(opcodes(commands), scsi.OpInquiry), "the disk's identity was not checked")
		check.That(t, commands[len(commands)-1].ch.Login.Multichannel, "the write went on the old channel")
		check.That(t, held.ch.Err() != nil, "the old channel is open")
		check.Equal(t, r.Stats().Reconnects, 0)
	})
}

func TestMoveFlushesOnTheOldChannel(t *testing.T) {
	run(t, setup{recovers: true}, func(t *testing.T, r *rig) {
		conn := r.further(t)
		held, written := r.startHeld(r.write)
		time.AfterFunc(time.Second, held.execute)
		check.NoError(t, r.Move(t.Context(), conn, commitNothing))
		check.NoError(t, <-written)
		flushed := func(c *command) bool { return c.CDB.Opcode() == scsi.OpSyncCache10 && c.ch == held.ch }
		check.That(t, slices.ContainsFunc(r.received(), flushed), "the old port keeps the write in its cache")

		r.setFault(func(c *command) bool { return c.fail(scsi.MediumError, 0) })
		check.ErrorHas(t, r.Move(t.Context(), r.further(t), commitNothing), "LUN 0")
		r.setFault(nil)
		check.ErrorHas(t, r.lun.Sync(), "lost an earlier write")
	})
}

func TestMoveChangesNothingIfItFails(t *testing.T) {
	errFull := errors.New("no room for the record")
	run(t, setup{target: separate, recovers: true}, func(t *testing.T, r *rig) {
		conn := r.further(t)
		held, written := r.startHeld(r.write)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		check.ErrorHas(t, r.Move(ctx, conn, func() error { return errFull }), "a write is still in flight")
		held.execute()
		check.NoError(t, <-written)

		check.ErrorIs(t, r.Move(t.Context(), conn, func() error { return errFull }), errFull)
		check.NoError(t, conn.Close())
		check.ErrorHas(t, r.Move(t.Context(), conn, commitNothing), "the new channel has ended")
		check.NoError(t, r.write(512))
		check.NoError(t, held.ch.Err())
	})
}

func TestMoveRepeatsAReadThatHangs(t *testing.T) {
	run(t, setup{recovers: true}, func(t *testing.T, r *rig) {
		conn := r.further(t)
		_, read := r.startHeld(r.read)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		check.NoError(t, r.Move(ctx, conn, commitNothing))
		check.NoError(t, <-read)
	})
}

func TestMoveFailsIfTheOldChannelIsLost(t *testing.T) {
	run(t, setup{recovers: true}, func(t *testing.T, r *rig) {
		err := r.Move(t.Context(), r.further(t), func() error {
			r.Leave(t.Context(), errors.New("lost"))
			return nil
		})
		check.ErrorHas(t, err, "lost its channel")
		check.NoError(t, r.write(512))
	})
}

func TestLeaveLeavesNoWriteInDoubt(t *testing.T) {
	run(t, setup{target: separate, recovers: true}, func(t *testing.T, r *rig) {
		held, written := r.startHeld(r.write)
		time.AfterFunc(time.Second, held.execute)
		r.Leave(t.Context(), errors.New("drained"))
		state, _ := r.State()
		check.Equal(t, state, session.Paused)
		check.NoError(t, <-written)
		check.NoError(t, r.write(512))
		check.Equal(t, r.Stats().Reconnects, 1)
	})
}

func TestSenseFromAnotherChannel(t *testing.T) {
	run(t, setup{recovers: true}, func(t *testing.T, r *rig) {
		check.NoError(t, r.write(512))
		r.received()
		r.NoteSense(scsi.LUN{}, scsi.Sense{Key: scsi.UnitAttention, Code: scsi.PowerOn + 1})
		check.NoError(t, r.lun.Sync())
		check.That(t, slices.Contains(opcodes(r.received()), scsi.OpInquiry), "the disk's identity was not checked")

		r.NoteSense(scsi.LUN{}, scsi.Sense{Key: scsi.MediumError, Deferred: true})
		check.ErrorHas(t, r.lun.Sync(), "lost an earlier write")
	})
}
