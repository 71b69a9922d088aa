package session_test

import (
	"bytes"
	"cmp"
	"net"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/session"
)

var block = bytes.Repeat([]byte{7}, 512)

func runArray(t *testing.T, test func(*testing.T, *array)) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) { test(t, newArray(t, b)) })
}

func startWrite(lun *session.LUN) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := lun.WriteAt(block, 0)
		done <- err
	}()
	return done
}

func wantState(t *testing.T, s *session.Session, want session.State) {
	t.Helper()
	got, why := s.State()
	explained := (why == nil) == (want == session.Running)
	check.That(t, got == want && explained, "the session is %v (%v), want %v", got, why, want)
}

func TestIOResumesSoonAfterAnyOutage(t *testing.T) {
	for _, outage := range []time.Duration{time.Second, 1600 * time.Millisecond, 20 * time.Second, time.Hour} {
		runArray(t, func(t *testing.T, a *array) {
			_, lun := a.open(session.Config{}, session.Recovery{})
			a.bed.SetFault(cut(testbed.TargetIP, portB))
			done := startWrite(lun)
			time.Sleep(outage)
			a.bed.SetFault(nil)
			healed := time.Now()
			check.NoError(t, <-done)
			check.That(t, time.Since(healed) < 2*time.Second, "after %v it took %v", outage, time.Since(healed))
		})
	}
}

func TestIdleDeadPeerIsNoticed(t *testing.T) {
	runArray(t, func(t *testing.T, a *array) {
		states := make(chan session.State, 9)
		s, _ := a.open(session.Config{}, session.Recovery{Notify: func(s session.State, _ error) { states <- s }})
		time.Sleep(time.Minute)
		check.Equal(t, s.Stats(), session.Stats{})
		a.bed.SetFault(cut(testbed.TargetIP))
		start := time.Now()
		check.Equal(t, <-states, session.Paused)
		check.That(t, time.Since(start) < 3500*time.Millisecond, "it took %v", time.Since(start))
		check.Equal(t, <-states, session.Running) // on the other port
	})
}

func TestLimit(t *testing.T) {
	for persist, want := range map[bool]session.State{true: session.Failing, false: session.Ended} {
		runArray(t, func(t *testing.T, a *array) {
			s, lun := a.open(session.Config{}, session.Recovery{Limit: time.Minute, Persist: persist})
			a.bed.SetFault(cut(testbed.TargetIP, portB))
			done := startWrite(lun)
			time.Sleep(time.Minute)
			wantState(t, s, session.Paused)
			err := <-done
			check.ErrorHas(t, err, "no path for 1m0s")
			check.ErrorIs(t, err, connection.ErrTimeout)
			wantState(t, s, want)
			check.ErrorHas(t, <-startWrite(lun), "no path")

			a.bed.SetFault(nil)
			time.Sleep(5 * time.Second)
			check.Equal(t, <-startWrite(lun) == nil, persist)
		})
	}
}

func TestTimeoutEscalates(t *testing.T) {
	abort, both := []srp.Function{srp.AbortTask}, []srp.Function{srp.AbortTask, srp.LUNReset}
	for _, tc := range []struct {
		name       string
		prepare    func(*array)
		reset      bool
		functions  []srp.Function
		reconnects uint64
	}{
		{"the abort works", func(a *array) { a.swallow = true }, true, abort, 0},
		{"it fails", func(a *array) { a.fault = first(1, hold) }, false, abort, 1},
		{"a reset is allowed", func(a *array) { a.fault = first(1, hold) }, true, both, 0},
		{"neither is answered", func(a *array) { a.swallow, a.deaf = true, true }, true, both, 1},
	} {
		runArray(t, func(t *testing.T, a *array) {
			s, lun := a.open(session.Config{}, session.Recovery{LUNReset: tc.reset})
			var ordered int
			a.change(func() {
				tc.prepare(a)
				inner := a.fault
				a.fault = func(c *command) bool {
					if c.Ordered {
						ordered++
					}
					return inner != nil && inner(c)
				}
			})
			check.NoError(t, <-startWrite(lun))
			a.change(func() {
				check.DeepEqual(t, a.functions, tc.functions)
				check.That(t, s.Stats().Reconnects == tc.reconnects && ordered == 1,
					"%s: %+v, and %d fences", tc.name, s.Stats(), ordered)
			})
		})
	}
}

func TestTimeoutResetsNoUnitThatHasNotShownTheDisk(t *testing.T) {
	runArray(t, func(t *testing.T, a *array) {
		s, lun := a.open(session.Config{}, session.Recovery{LUNReset: true})
		check.NoError(t, <-startWrite(lun))
		held := false
		a.change(func() {
			a.fault = func(c *command) bool {
				if held || c.CDB.Opcode() != scsi.OpInquiry {
					return false
				}
				held = true
				return hold(c)
			}
		})
		a.reset()
		check.NoError(t, <-startWrite(lun))
		a.change(func() { check.DeepEqual(t, a.functions, []srp.Function{srp.AbortTask}) })
		check.Equal(t, s.Stats().Reconnects, 2)
	})
}

func TestCommandThatIsNeverAnsweredFailsAtTheLimit(t *testing.T) {
	runArray(t, func(t *testing.T, a *array) {
		s, lun := a.open(session.Config{}, session.Recovery{Limit: 5 * time.Minute, Persist: true})
		a.change(func() { a.fault = first(1000, hold) })
		check.ErrorIs(t, <-startWrite(lun), session.ErrTimeout)
		check.That(t, s.Stats().Reconnects < 10, "got %+v", s.Stats())
	})
}

// otherDisk makes READ CAPACITY report a size.
func otherDisk(blocks scsi.LBA) fault {
	return func(c *command) bool {
		if c.CDB.Opcode() != scsi.OpServiceActionIn {
			return false
		}
		data := (&scsi.Capacity{LastLBA: blocks - 1, BlockSize: 512}).Append(nil)
		_ = c.ch.Write(connection.Region(c.Buffers[0]), data, func(error) {})
		return c.respond(srp.Rsp{})
	}
}

func TestAnotherDiskAfterAReconnectGetsNoWrite(t *testing.T) {
	runArray(t, func(t *testing.T, a *array) {
		_, lun := a.open(session.Config{}, session.Recovery{})
		a.change(func() { a.swallow = true })
		done := startWrite(lun)
		testbed.Settle()
		a.change(func() { a.fault = otherDisk(8) })
		a.reset()
		check.ErrorIs(t, <-done, session.ErrChanged)
		a.change(func() { a.fault = nil })
		check.ErrorIs(t, <-startWrite(lun), session.ErrChanged)
		check.ErrorIs(t, lun.Refresh(t.Context()), session.ErrChanged)
		check.That(t, !bytes.Contains(a.disk.Contents(), block[:1]), "the write has landed")
	})
}

func TestRefreshFindsGrowth(t *testing.T) {
	runArray(t, func(t *testing.T, a *array) {
		a.fault = otherDisk(8)
		_, lun := a.open(session.Config{}, session.Recovery{})
		a.change(func() { a.fault = nil })
		a.reset()
		check.NoError(t, <-startWrite(lun))
		check.Equal(t, lun.Info().Size, 8*512)
		check.NoError(t, lun.Refresh(t.Context()))
		_, err := lun.WriteAt(block, arraySize-512)
		check.NoError(t, err)
	})
}

func TestResumeFencesAndChecks(t *testing.T) {
	runArray(t, func(t *testing.T, a *array) {
		dead, lun := a.open(session.Config{}, session.Recovery{})
		a.change(func() { a.slow = 10 * time.Second })
		lost := startWrite(lun)
		testbed.Settle()
		check.NoError(t, dead.Close())
		check.ErrorIs(t, <-lost, net.ErrClosed)

		wrong := lun.Info()
		wrong.WWID += "0"
		s, luns := a.resume(session.Recovery{}, lun.Info(), wrong)
		wantState(t, s, session.Paused)
		_, err := luns[0].WriteAtFUA(make([]byte, 512), 0)
		check.NoError(t, err)
		check.NoError(t, luns[0].Discard(512, 512))
		check.ErrorIs(t, <-startWrite(luns[1]), session.ErrChanged)
		time.Sleep(time.Minute)
		check.That(t, !bytes.Contains(a.disk.Contents(), block[:1]), "the old write has won")
	})
}

func TestStandbyPortIsLeft(t *testing.T) {
	runArray(t, func(t *testing.T, a *array) {
		var why error
		keepFirst := func(_ session.State, err error) { a.change(func() { why = cmp.Or(why, err) }) }
		s, lun := a.open(session.Config{}, session.Recovery{Notify: keepFirst})
		a.change(func() { a.fault = first(1, func(c *command) bool { return c.fail(scsi.NotReady, scsi.ALUAStandby) }) })
		check.NoError(t, <-startWrite(lun))
		a.change(func() { check.ErrorIs(t, why, session.ErrStandby) })

		a.change(func() {
			a.fault = first(1<<30, func(c *command) bool { return c.fail(scsi.NotReady, scsi.ALUAStandby) })
		})
		check.Equal(t, check.ErrorAs[*session.CommandError](t, <-startWrite(lun)).ASCQ, 0x0b)
		check.That(t, s.Stats().Reconnects < 10, "got %+v", s.Stats())
	})
}

func TestIOFollowsTheActivePort(t *testing.T) {
	for _, state := range []scsi.AccessState{scsi.AccessStandby, scsi.AccessUnavailable, scsi.AccessOffline} {
		runArray(t, func(t *testing.T, a *array) {
			a.disk.SetAccess(groupA, state)
			s, lun := a.open(session.Config{}, session.Recovery{})
			check.NoError(t, <-startWrite(lun))
			check.Equal(t, s.Stats().Reconnects, 1)

			time.Sleep(time.Minute)
			a.disk.SetAccess(groupB, scsi.AccessTransitioning)
			done := startWrite(lun)
			time.Sleep(20 * time.Second)
			check.Equal(t, s.Stats().Reconnects, 1) // a transition is waited for
			a.disk.SetAccess(groupA, scsi.AccessOptimized)
			a.disk.SetAccess(groupB, state)
			check.NoError(t, <-done)
			check.Equal(t, s.Stats().Reconnects, 2)
		})
	}
}

func TestPowerOnFailsTheFlushOfWhatWasCached(t *testing.T) {
	for _, tc := range []struct{ synced, writeThrough, lost bool }{{lost: true}, {synced: true}, {writeThrough: true}} {
		runArray(t, func(t *testing.T, a *array) {
			_, lun := a.open(session.Config{WriteThrough: tc.writeThrough}, session.Recovery{})
			check.NoError(t, <-startWrite(lun))
			if tc.synced {
				check.NoError(t, lun.Sync())
			}
			a.reset()
			a.change(func() {
				a.fault = func(c *command) bool {
					a.fault = nil
					return c.fail(scsi.UnitAttention, scsi.PowerOn)
				}
			})
			check.Equal(t, lun.Sync() != nil, tc.lost)
		})
	}
}

func TestFirstLoginFencesItsPredecessor(t *testing.T) {
	runArray(t, func(t *testing.T, a *array) {
		a.lastWrite = time.Now().Add(10 * time.Second)
		a.open(session.Config{}, session.Recovery{})
		check.That(t, time.Now().After(a.lastWrite), "the disk was opened before an old write had landed")
	})
}

func TestResumeWithAnImpossibleBlockSizeFailsOnlyThatLUN(t *testing.T) {
	for _, blockSize := range []int{0, -512, 3} {
		runArray(t, func(t *testing.T, a *array) {
			old, lun := a.open(session.Config{}, session.Recovery{})
			check.NoError(t, old.Close())
			good, bad := lun.Info(), lun.Info()
			bad.BlockSize = blockSize
			_, luns := a.resume(session.Recovery{}, good, bad)
			for _, start := range []bool{false, true} {
				for _, write := range []bool{false, true} {
					_, err := transfer(luns[1], aio.Request{Data: make([]byte, 512), Write: write}, start)
					check.ErrorIs(t, err, session.ErrChanged)
				}
			}
			check.ErrorIs(t, luns[1].Sync(), session.ErrChanged)
			check.ErrorIs(t, luns[1].Discard(0, 512), session.ErrChanged)
			check.ErrorIs(t, luns[1].Refresh(t.Context()), session.ErrChanged)
			check.NoError(t, <-startWrite(luns[0]))
		})
	}
}

func TestResumeSplitsTransfersAtWholeBlocks(t *testing.T) {
	for _, maxTransfer := range []int{700, 0, -1} {
		runArray(t, func(t *testing.T, a *array) {
			old, lun := a.open(session.Config{}, session.Recovery{})
			check.NoError(t, old.Close())
			info := lun.Info()
			info.MaxTransfer = maxTransfer
			want := testbed.Random(4096)
			_, luns := a.resume(session.Recovery{}, info)
			_, err := luns[0].WriteAt(want, 0)
			check.NoError(t, err)
			check.That(t, bytes.HasPrefix(a.disk.Contents(), want), "the data differs")
		})
	}
}

func TestStateString(t *testing.T) {
	for state, want := range map[session.State]string{0: "State(0)", session.Paused: "paused", 9: "State(9)"} {
		check.Equal(t, state.String(), want)
	}
}
