package session_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/session"
)

var (
	scst     = target.Config{Emulate: target.SCST}
	separate = target.Config{Emulate: target.SeparateTaskSets, Vendor: "ACME"}
	newer    = slices.Repeat([]byte{9}, 512)
)

const heldFor = 12 * time.Second

// fenceRig is an array whose targets do their own ordering, and what its sessions have sent and reported.
type fenceRig struct {
	*array
	events     []session.FenceEvent
	logSelects int
}

func runFence(t *testing.T, cfg target.Config, f fault, test func(*testing.T, *fenceRig)) {
	t.Helper()
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		r := &fenceRig{array: newEmulatedArray(t, b, cfg)}
		r.fault = func(c *command) bool {
			if c.CDB.Opcode() == scsi.OpLogSelect {
				r.logSelects++
			}
			return f != nil && f(c)
		}
		test(t, r)
	})
}

func (r *fenceRig) recovery(lunReset bool) session.Recovery {
	return session.Recovery{LUNReset: lunReset, NotifyFence: func(e session.FenceEvent) {
		r.change(func() { r.events = append(r.events, e) })
	}}
}

// told returns the events so far, each as "warning", "failing" or "cleared".
func (r *fenceRig) told() (kinds []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, e := range r.events {
		switch {
		case e.Err == nil:
			kinds = append(kinds, "cleared")
		case errors.Is(e.Err, session.ErrUnfenced):
			kinds = append(kinds, "failing")
		default:
			kinds = append(kinds, "warning")
		}
	}
	return kinds
}

func (r *fenceRig) resets() (n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, function := range r.functions {
		if function == srp.LUNReset {
			n++
		}
	}
	return n
}

// holdWrite returns once the disk holds a write of block.
func (r *fenceRig) holdWrite(lun *session.LUN, d time.Duration) <-chan error {
	r.change(func() { r.slow = d })
	done := startWrite(lun)
	testbed.Settle()
	return done
}

// loseWrite has the disk hold a write while the link drops, and returns how its call ends.
func (r *fenceRig) loseWrite(lun *session.LUN) error {
	done := r.holdWrite(lun, heldFor)
	r.bed.SetFault(cut(testbed.TargetIP, portB))
	time.Sleep(4 * time.Second)
	r.bed.SetFault(nil)
	return <-done
}

// wantNewerToStay writes over the held write, and checks the disk when that has had time to land.
func (r *fenceRig) wantNewerToStay(lun *session.LUN) {
	r.t.Helper()
	_, err := lun.WriteAt(newer, 0)
	check.NoError(r.t, err)
	check.NoError(r.t, lun.Sync())
	time.Sleep(2 * heldFor)
	check.That(r.t, bytes.HasPrefix(r.disk.Contents(), newer), "a flushed write was lost")
}

// controlPage answers MODE SENSE for that page.
func controlPage(data []byte) fault {
	return func(c *command) bool {
		if c.CDB.Opcode() != scsi.OpModeSense6 || c.CDB.ModePage() != scsi.ModePageControl {
			return false
		}
		if data == nil {
			return c.fail(scsi.IllegalRequest, scsi.InvalidField)
		}
		_ = c.ch.Write(connection.Region(c.Buffers[0]), data, func(error) {})
		return c.respond(srp.Rsp{In: srp.Residual(int(c.Buffers[0].Len) - len(data))})
	}
}

func onLogSelect(f fault) fault {
	return func(c *command) bool { return c.CDB.Opcode() == scsi.OpLogSelect && f(c) }
}

func TestAHeldWriteNeverLandsAfterANewerOne(t *testing.T) {
	for name, tc := range map[string]struct {
		target    target.Config
		fault     fault
		logSelect bool
		resets    int
	}{
		"one task set":              {target: target.Config{Vendor: "ACME"}},
		"SCST":                      {target: scst, logSelect: true},
		"SCST with another vendor":  {target: target.Config{Emulate: target.SCST, Vendor: "ACME"}, logSelect: true},
		"SCST with TST 0":           {target: scst, fault: controlPage(new(scsi.Control).Append(nil)), logSelect: true},
		"one task set, SCST's name": {target: target.Config{Vendor: scsi.SCSTBlockVendor}, logSelect: true},
		"srpinit's first target":    {fault: controlPage(nil)},
		"separate task sets":        {target: separate, resets: 1},
	} {
		t.Run(name, func(t *testing.T) {
			runFence(t, tc.target, tc.fault, func(t *testing.T, r *fenceRig) {
				_, lun := r.open(session.Config{}, r.recovery(true))
				check.Equal(t, r.resets(), 0)
				check.NoError(t, r.loseWrite(lun))
				r.wantNewerToStay(lun)
				check.Equal(t, r.resets(), tc.resets)
				check.Equal(t, len(r.told()), tc.resets) // the warning at the first login
				r.change(func() { check.Equal(t, r.logSelects > 0, tc.logSelect) })
			})
		})
	}
}

// Here the target has one thread, and so begins a queued write only when a LOG SELECT has ended.
func TestSCSTsQueuedWritesAreFencedToo(t *testing.T) {
	const writes = 5
	runFence(t, scst, nil, func(t *testing.T, r *fenceRig) {
		_, lun := r.open(session.Config{}, r.recovery(false))
		queued := 0
		land := func() {
			if queued > 0 {
				queued--
				r.disk.Store(block, 0)
			}
		}
		queue := first(writes, func(*command) bool {
			queued++
			return true
		})
		drain := onLogSelect(func(*command) bool {
			land()
			return false
		})
		r.change(func() { r.fault = func(c *command) bool { return queue(c) || drain(c) } })
		var done []<-chan error
		for range writes {
			done = append(done, startWrite(lun))
		}
		testbed.Settle()
		r.reset()
		for _, write := range done {
			check.NoError(t, <-write)
		}
		r.after(heldFor, func() { r.change(land) })
		r.wantNewerToStay(lun)
	})
}

func TestWithoutABarrierOnlyALostWriteFailsWrites(t *testing.T) {
	failing := func(code scsi.SenseCode) fault {
		return onLogSelect(func(c *command) bool { return c.fail(scsi.IllegalRequest, code) })
	}
	answering := func(status scsi.Status) fault {
		return onLogSelect(func(c *command) bool { return c.respond(srp.Rsp{Status: status}) })
	}
	like := &scsi.Control{TaskSet: scsi.TaskSetPerNexus, SelfTestTime: scsi.SCSTSelfTestTime}
	for name, tc := range map[string]struct {
		target target.Config
		fault  fault
		reason string
	}{
		"separate task sets":         {separate, nil, "TST is not 0"},
		"SCST's answer, not SCST":    {separate, failing(scsi.InvalidField), "TST is not 0"},
		"SCST's control page only":   {separate, controlPage(like.Append(nil)), "TST is not 0"},
		"SCST without LOG SELECT":    {scst, failing(scsi.InvalidOpcode), "TST is not 0"},
		"SCST that takes LOG SELECT": {scst, answering(scsi.Good), "TST is not 0"},
		"SCST that is reserved":      {scst, answering(scsi.ReservationConflict), "RESERVATION CONFLICT"},
		"no control page":            {separate, controlPage(nil), "no control mode page"},
		"another page in its place":  {separate, controlPage(new(scsi.Mode).Append(nil)), "no control mode page"},
	} {
		t.Run(name, func(t *testing.T) {
			runFence(t, tc.target, tc.fault, func(t *testing.T, r *fenceRig) {
				s, lun := r.open(session.Config{}, r.recovery(false))
				r.reset()
				time.Sleep(time.Second)
				check.NoError(t, <-startWrite(lun))
				check.DeepEqual(t, r.told(), []string{"warning"})

				err := r.loseWrite(lun)
				check.ErrorIs(t, err, session.ErrUnfenced)
				check.ErrorHas(t, err, tc.reason)
				_, err = transfer(lun, aio.Request{Data: newer, Write: true}, true)
				check.ErrorIs(t, err, session.ErrUnfenced)
				check.ErrorIs(t, lun.Discard(0, 512), session.ErrUnfenced)
				check.NoError(t, readBlock(lun))
				check.NoError(t, lun.Sync())
				check.NoError(t, lun.Refresh(t.Context()))
				check.NoError(t, lun.Err())
				rescanned, err := s.LUNs(t.Context())
				check.NoError(t, err)
				check.ErrorIs(t, <-startWrite(rescanned[0]), session.ErrUnfenced)
				check.ErrorIs(t, lun.WriteErr(), session.ErrUnfenced)
				check.DeepEqual(t, r.told(), []string{"warning", "failing"})
				check.Equal(t, r.resets(), 0)

				check.NoError(t, s.Close())
				time.Sleep(heldFor)
				_, lun = r.open(session.Config{}, r.recovery(false))
				r.wantNewerToStay(lun)
			})
		})
	}
}

func TestRefreshTriesTheFenceAgain(t *testing.T) {
	reserved := true
	refusing := onLogSelect(func(c *command) bool {
		return reserved && c.respond(srp.Rsp{Status: scsi.ReservationConflict})
	})
	runFence(t, scst, refusing, func(t *testing.T, r *fenceRig) {
		_, lun := r.open(session.Config{}, r.recovery(false))
		check.ErrorIs(t, r.loseWrite(lun), session.ErrUnfenced)
		r.change(func() { reserved = false })
		check.NoError(t, lun.Refresh(t.Context()))
		check.NoError(t, lun.WriteErr())
		r.wantNewerToStay(lun)
		check.DeepEqual(t, r.told(), []string{"warning", "failing", "cleared"})
	})
}

func TestARefusedResetIsNoFence(t *testing.T) {
	runFence(t, separate, nil, func(t *testing.T, r *fenceRig) {
		_, lun := r.open(session.Config{}, r.recovery(true))
		r.change(func() { r.unmanaged = true })
		err := r.loseWrite(lun)
		check.ErrorIs(t, err, session.ErrUnfenced)
		check.ErrorHas(t, err, "refuses LUN RESET")
	})
}

func TestAnotherDiskIsNotReset(t *testing.T) {
	runFence(t, separate, nil, func(t *testing.T, r *fenceRig) {
		_, lun := r.open(session.Config{}, r.recovery(true))
		r.change(func() { r.fault = otherDisk(8) })
		check.ErrorIs(t, r.loseWrite(lun), session.ErrChanged)
		check.Equal(t, r.resets(), 0)
	})
}

func TestAnAbortedWriteIsNotInDoubt(t *testing.T) {
	runFence(t, separate, nil, func(t *testing.T, r *fenceRig) {
		s, lun := r.open(session.Config{}, r.recovery(false))
		r.change(func() { r.swallow = true })
		check.NoError(t, <-startWrite(lun))
		check.Equal(t, s.Stats().Aborts, 1)
	})
}

func TestHandOver(t *testing.T) {
	const patience = 5 * time.Second
	for name, tc := range map[string]struct {
		target          target.Config
		held            time.Duration
		clean, writable bool
	}{
		"nothing is in flight":   {separate, 0, true, true},
		"a write ends in time":   {separate, patience / 2, true, true},
		"a write does not":       {separate, heldFor, false, false},
		"a write does not, SCST": {scst, heldFor, false, true},
	} {
		t.Run(name, func(t *testing.T) {
			runFence(t, tc.target, nil, func(t *testing.T, r *fenceRig) {
				s, lun := r.open(session.Config{}, r.recovery(false))
				done := r.holdWrite(lun, tc.held)
				ctx, cancel := context.WithTimeout(t.Context(), patience)
				defer cancel()
				clean := s.HandOver(ctx)
				check.NoError(t, s.Close())
				check.Equal(t, <-done == nil, tc.clean)
				check.Equal(t, len(clean) == 1, tc.clean)

				s, luns := r.resume(session.Recovery{Clean: clean}, lun.Info())
				lun = luns[0]
				if tc.writable {
					r.wantNewerToStay(lun)
					return
				}
				check.ErrorIs(t, <-startWrite(lun), session.ErrUnfenced)
				check.Equal(t, len(s.HandOver(t.Context())), 0) // a second handover does not clear it
			})
		})
	}
}

func TestFirstLoginOnSCSTFencesItsPredecessor(t *testing.T) {
	runFence(t, scst, nil, func(t *testing.T, r *fenceRig) {
		s, lun := r.open(session.Config{}, r.recovery(false))
		done := r.holdWrite(lun, heldFor)
		check.NoError(t, s.Close())
		<-done
		_, lun = r.open(session.Config{}, r.recovery(false))
		r.wantNewerToStay(lun)
	})
}

func TestSCSTsAttentionAtEachLoginIsNoPowerOn(t *testing.T) {
	runFence(t, scst, nil, func(t *testing.T, r *fenceRig) {
		s, lun := r.open(session.Config{}, r.recovery(false))
		check.NoError(t, <-startWrite(lun))
		r.reset()
		time.Sleep(time.Second)
		before := s.Stats().Retried
		check.NoError(t, lun.Sync())
		check.That(t, s.Stats().Retried > before, "the target raised no attention")
	})
}
