package session_test

import (
	"bytes"
	"cmp"
	"context"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/session"
)

func TestDepthIsTheLeastOfCreditsProfileAndConfig(t *testing.T) {
	for want, s := range map[int]setup{
		1:   {target: target.Config{Credits: 1}},
		4:   {target: target.Config{Credits: 5}}, // one is held back
		6:   {profileDepth: 6},
		7:   {session: session.Config{QueueDepth: 7}},
		300: {target: target.Config{Credits: 512}, profileDepth: 300, session: session.Config{QueueDepth: 400}},
	} {
		run(t, s, func(t *testing.T, r *rig) {
			r.setFault(hold)
			errs := r.startReads(500)
			time.Sleep(time.Second)
			held := r.received()
			check.That(t, len(held) == want && r.Depth() == want,
				"%d commands arrived at depth %d, want %d", len(held), r.Depth(), want)
			r.setFault(nil)
			for i := range held { // responses may come in any order
				held[len(held)-1-i].execute()
			}
			for range 500 {
				check.NoError(t, <-errs)
			}
			tags := make(map[srp.Tag]bool)
			for _, c := range append(held, r.received()...) {
				tags[c.Tag] = true
			}
			check.Equal(t, len(tags), 500)
		})
	}
}

func TestEveryKindOfIUMovesCredits(t *testing.T) {
	run(t, setup{target: target.Config{Credits: 3}}, func(t *testing.T, r *rig) {
		r.setFault(hold)
		r.startReads(50)
		check.Equal(t, len(r.received()), 2)
		for _, step := range []struct {
			iu   []byte
			want int
		}{
			{(&srp.CredReq{Tag: 11, Credits: 3}).Append(nil), 3},
			{(&srp.CredReq{Tag: 12, Credits: -2}).Append(nil), 0},
			{(&srp.Rsp{Tag: 0xbad, Credits: 3}).Append(nil), 1},
			{srp.AppendBare(nil, 0xee, 0), 0},
			{(&srp.AERReq{Tag: 13, Credits: 4, Sense: []byte{0x72, 0, 0x0b, 1}}).Append(nil), 4},
		} {
			r.send(t, step.iu)
			check.Equal(t, len(r.received()), step.want)
		}
		check.DeepEqual(t, r.others, [][]byte{{0: 0x41, 15: 11}, {0: 0x41, 15: 12}, {0: 0x42, 15: 13}})
		check.Equal(t, r.Stats().Dropped, 2)
	})
}

func TestTargetThatKeepsItsCreditsTimesOut(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		r.send(t, (&srp.CredReq{Credits: -128}).Append(nil))
		testbed.Settle()
		err := r.read(512)
		check.ErrorIs(t, err, session.ErrTimeout)
		check.ErrorHas(t, err, "credit")
	})
}

func TestEndFailsAllIO(t *testing.T) {
	logout := (&srp.TLogout{Reason: 4}).Append(nil)
	for name, tc := range map[string]struct {
		end  func(*testing.T, *rig)
		want error
	}{
		"Close":    {func(t *testing.T, r *rig) { check.NoError(t, r.Close()) }, net.ErrClosed},
		"DREQ":     {func(t *testing.T, r *rig) { check.NoError(t, r.channel.Close()) }, connection.ErrDisconnected},
		"T_LOGOUT": {func(t *testing.T, r *rig) { r.send(t, logout) }, connection.ErrDisconnected},
		"bad IU":   {func(t *testing.T, r *rig) { r.send(t, srp.AppendBare(nil, srp.TypeRsp, 0)) }, wire.ErrTruncated},
		"timeout":  {func(*testing.T, *rig) { time.Sleep(8 * time.Second) }, session.ErrTimeout},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, setup{session: session.Config{QueueDepth: 4}}, func(t *testing.T, r *rig) {
				r.setFault(hold)
				errs := r.startReads(10)
				time.Sleep(55 * time.Second)
				check.NoError(t, r.Err())
				tc.end(t, r)
				for range 10 {
					check.ErrorIs(t, <-errs, tc.want)
				}
				<-r.Done()
				<-r.channel.Done()
				check.ErrorIs(t, r.write(512), tc.want)
			})
		})
	}
}

func TestKeyIsRevokedWithItsResponse(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		r.setFault(func(c *command) bool {
			c.execute()
			return c.ch.Write(connection.Region(c.Buffers[0]), make([]byte, 512), func(error) {}) == nil
		})
		got := make([]byte, 512)
		_, err := r.lun.ReadAt(got, 0)
		check.NoError(t, err)
		<-r.Done()
		check.ErrorHas(t, r.Err(), "tried to write memory that is not open")
		check.That(t, bytes.Equal(got, r.stored()[:512]), "the late WRITE landed")
	})
}

func TestKeyHasOneDirection(t *testing.T) {
	run(t, setup{target: target.Config{NoImmediateData: true}}, func(t *testing.T, r *rig) {
		r.setFault(func(c *command) bool {
			return c.ch.Write(connection.Region(c.Buffers[0]), []byte{1}, func(error) {}) == nil
		})
		check.ErrorHas(t, r.write(512), "tried to write memory that is not open")
	})
	run(t, setup{}, func(t *testing.T, r *rig) {
		r.setFault(func(c *command) bool {
			return c.ch.Read(connection.Region(c.Buffers[0]), []byte{1}, func(error) {}) == nil
		})
		check.ErrorHas(t, r.read(512), "tried to read memory that is not open")
	})
}

func TestCancelledScanLeavesTheSessionUsable(t *testing.T) {
	run(t, setup{session: session.Config{QueueDepth: 1}}, func(t *testing.T, r *rig) {
		r.setFault(hold)
		for range 2 { // the first waits for its response, the second for a slot
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			_, err := r.LUNs(ctx)
			cancel()
			check.ErrorIs(t, err, context.DeadlineExceeded)
		}
		held := r.received()
		check.DeepEqual(t, opcodes(held), []scsi.Opcode{scsi.OpReportLUNs})
		r.setFault(nil)
		held[0].execute()
		check.NoError(t, r.read(512))
	})
}

// Whatever a target sends in place of a response, a read fails or returns the disk's bytes.
func FuzzResponse(f *testing.F) {
	f.Add((&srp.Rsp{Credits: 1}).Append(nil))
	f.Add((&srp.Rsp{Credits: -1 << 31, Status: scsi.CheckCondition, In: -9, Sense: []byte{0x72, 6, 0x29, 0}}).Append(nil))
	f.Add((&srp.AERReq{Sense: []byte{0x70}}).Append(nil))
	f.Fuzz(func(t *testing.T, iu []byte) {
		run(t, setup{}, func(t *testing.T, r *rig) {
			r.setFault(first(1, func(c *command) bool {
				iu = bytes.Clone(iu)
				if len(iu) >= 16 {
					copy(iu[8:], c.iu[8:16])
				}
				return c.ch.Send(iu, nil) == nil
			}))
			got := make([]byte, 512)
			_, err := r.lun.ReadAt(got, 0)
			check.That(t, err != nil || bytes.Equal(got, r.stored()[:512]), "the read succeeded with wrong data")
		})
	})
}

func TestSlowProgressIsNotATimeout(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		r.setFault(hold)
		errs := r.startReads(10)
		held := r.received()
		slices.SortFunc(held, func(a, b *command) int { return cmp.Compare(a.Tag, b.Tag) })
		for _, c := range held {
			time.Sleep(50 * time.Second)
			c.execute()
			check.NoError(t, <-errs)
		}
	})
}

func TestOneStuckCommandTimesOutAmidTraffic(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		r.setFault(first(1, hold))
		errs, start := r.startReads(1), time.Now()
		r.received()
		for {
			if err := r.read(512); err != nil {
				break
			}
			check.That(t, time.Since(start) < 65*time.Second, "the session has not ended")
			time.Sleep(time.Second)
		}
		check.ErrorHas(t, <-errs, "did not respond to READ within 1m0s")
	})
}
