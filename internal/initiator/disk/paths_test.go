package disk_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/lunstat"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

func TestIOTakesThePathWithTheLeastWork(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		r.writeMany(r.Disk, 10)
		check.Equal(t, r.byPort(scsi.OpWrite10), [2]int{5, 5})
		var io lunstat.IO
		r.Paths()[1].Collect(&io)
		check.Equal(t, io.Writes, 5)

		busy, done := r.holdWrite(time.Second)
		r.writeMany(r.Disk, 10)
		check.Equal(t, r.byPort(scsi.OpWrite10)[busy], 0)
		check.NoError(t, (<-done).err)
	})
}

func TestFailoverStaysOnOnePath(t *testing.T) {
	run(t, setup{disk: disk.Config{Policy: disk.Failover}}, func(t *testing.T, r *rig) {
		r.setFault(once(scsi.OpWrite10, func(c *command) bool { return c.fail(scsi.UnitAttention, scsi.LUNsChanged) }))
		r.writeMany(r.Disk, 10)
		check.Equal(t, r.byPort(scsi.OpWrite10), [2]int{11, 0})
		r.cut(0)
		check.NoError(t, read(r.Disk, 0))
		r.cut()
		time.Sleep(time.Minute)
		check.NoError(t, r.Confirm(t.Context()))
		r.writeMany(r.Disk, 10)
		check.Equal(t, r.byPort(scsi.OpWrite10), [2]int{0, 10})
		spare, used := r.Paths()[0].Status(), r.Paths()[1].Status()
		check.That(t, spare.Ready && !spare.InUse && used.InUse, "got %+v and %+v", spare, used)
	})
}

// The target has acknowledged the command, so only a probe can find the cut.
func TestAReadMovesWithinTwoSeconds(t *testing.T) {
	for idle := time.Duration(0); idle < 2*time.Second; idle += 130 * time.Millisecond {
		run(t, setup{}, func(t *testing.T, r *rig) {
			time.Sleep(idle)
			r.setFault(once(scsi.OpRead10, swallow))
			done := start(func() error { return read(r.Disk, 0) })
			r.cut(r.received(scsi.OpRead10)[0].port())
			result := <-done
			check.That(t, result.err == nil && result.took < 2*time.Second, "after %v: %+v", idle, result)
		})
	}
}

func TestTwoAddressesOfOnePortDoNotEvictEachOther(t *testing.T) {
	run(t, setup{onePort: true, channels: 2}, func(t *testing.T, r *rig) {
		r.cut(1)
		time.Sleep(20 * time.Second)
		r.cut()
		time.Sleep(20 * time.Second)
		check.Equal(t, r.reconnects(), 1)
		check.Equal(t, r.ports[0].Channels(), 4) // the lost ones have been closed along the other path

		r.cut(0, 1)
		time.Sleep(20 * time.Second)
		r.cut()
		time.Sleep(20 * time.Second)
		check.That(t, r.reconnects() <= 4 && r.ports[0].Channels() == 4,
			"%d reconnects have left %d channels", r.reconnects(), r.ports[0].Channels())
	})
}

func TestATakeOverClosesTheOldChannelsOfEveryPort(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		var dead []*nexus.Nexus
		for _, cfg := range r.configs(setup{}, 101) {
			cfg.Recovery = nil
			n, err := nexus.Open(t.Context(), cfg)
			check.NoError(t, err)
			defer n.Close()
			dead = append(dead, n)
		}
		for _, n := range r.nexuses {
			_ = n.Close() // one has been evicted
		}
		for _, cfg := range r.configs(setup{}, 102) {
			defer nexus.TakeOver(cfg, errTest).Close()
		}
		time.Sleep(2 * time.Second)
		for i, n := range dead {
			check.ErrorIs(t, n.Err(), connection.ErrDisconnected)
			check.Equal(t, r.ports[i].Channels(), 1)
		}
	})
}

func TestChannelsShareTheWorkAndRecoverTogether(t *testing.T) {
	run(t, setup{channels: 3, disk: disk.Config{Policy: disk.Failover}}, func(t *testing.T, r *rig) {
		for queue := range 6 {
			done := make(chan func() error, 1)
			request := aio.Request{Data: make([]byte, blockSize), Queue: queue, Done: func(f func() error) { done <- f }}
			check.That(t, r.Start(&request) && <-done == nil, "queue %d has needed a blocking call", queue)
		}
		reads := r.received(scsi.OpRead10)
		for i, c := range reads {
			check.That(t, c.ch == reads[i%3].ch && c.ch != reads[(i+1)%3].ch, "read %d is on the wrong channel", i)
		}
		check.NoError(t, reads[2].ch.Close())
		time.Sleep(10 * time.Second)
		check.That(t, reads[0].ch.Err() != nil, "a channel has outlived its sibling")
		check.Equal(t, r.nexuses[0].Channels(), 3)
	})
}

// A new connection has small windows.
func TestThePartsOfARequestTakeTheChannelOfItsQueue(t *testing.T) {
	for _, op := range []scsi.Opcode{scsi.OpRead10, scsi.OpWrite10} {
		run(t, setup{channels: 2, disk: disk.Config{Policy: disk.Failover}}, func(t *testing.T, r *rig) {
			queues := make(map[*target.Channel]int)
			for queue := range 2 {
				done := make(chan func() error, 1)
				request := aio.Request{Data: make([]byte, 1<<20), Write: op == scsi.OpWrite10, Queue: queue}
				request.Done = func(rest func() error) { done <- rest }
				check.That(t, r.Start(&request), "the %v of queue %d was refused", op, queue)
				rest := <-done
				check.That(t, rest != nil, "the %v of queue %d was not split", op, queue)
				check.NoError(t, rest())
				parts := r.received(op)
				check.That(t, len(parts) > 1, "it has %d parts", len(parts))
				for i, part := range parts {
					check.That(t, part.ch == parts[0].ch, "part %d of the %v is on another channel", i, op)
				}
				queues[parts[0].ch] = queue
			}
			check.Equal(t, len(queues), 2)
		})
	}
}

func TestARegisteredDiskUsesOneChannelOnSCST(t *testing.T) {
	for emulate, want := range map[target.Emulation]int{target.SCST: 1, target.LIO: 2} {
		s := setup{target: target.Config{Emulate: emulate}, channels: 2, disk: disk.Config{Policy: disk.Failover}}
		run(t, s, func(t *testing.T, r *rig) {
			r.SetRegistered(true)
			first, second := start(func() error { return read(r.Disk, 0) }), start(func() error { return read(r.Disk, 1) })
			check.NoError(t, errors.Join((<-first).err, (<-second).err))
			done := make(chan func() error, 1)
			r.Start(&aio.Request{Data: make([]byte, blockSize), Queue: 1, Done: func(f func() error) { done <- f }})
			<-done
			used := make(map[*target.Channel]bool)
			for _, c := range r.received(scsi.OpRead10) {
				used[c.ch] = true
			}
			check.Equal(t, len(used), want)
		})
	}
}

func TestAClashFailsOnlyItsPath(t *testing.T) {
	for name, make := range map[string]func(*testing.T, *target.Disk) *target.Disk{
		"another disk": func(t *testing.T, _ *target.Disk) *target.Disk {
			d, _ := testbed.Disk(t, diskSize, target.DiskOptions{BlockSize: blockSize})
			return d
		},
		"a larger clone":            clone(2*diskSize, blockSize),
		"a smaller clone":           clone(diskSize/2, blockSize),
		"a clone with other blocks": clone(diskSize, 4096),
	} {
		t.Run(name, func(t *testing.T) {
			s := setup{secondPort: func(t *testing.T, r *rig) []*target.Disk { return []*target.Disk{make(t, r.served[0])} }}
			s.before = func(r *rig) { // the wrong path is checked first
				_, err := r.Paths()[1].Examine(r.t.Context())
				check.NoError(r.t, err)
			}
			run(t, s, func(t *testing.T, r *rig) {
				r.writeMany(r.Disk, 10)
				check.ErrorIs(t, r.Paths()[1].Status().Problem, disk.ErrChanged)
				r.cut(0)
				done := start(func() error { return write(r.Disk, older, 0) })
				time.Sleep(time.Minute)
				r.cut()
				check.NoError(t, errors.Join((<-done).err, r.Err()))
				check.Equal(t, r.byPort(scsi.OpWrite10)[1], 0)
			})
		})
	}
}

func TestAClashIsNotTheReasonWhenTheOtherPathIsGivenUp(t *testing.T) {
	other := func(t *testing.T, _ *rig) []*target.Disk {
		d, _ := testbed.Disk(t, diskSize, target.DiskOptions{BlockSize: blockSize})
		return []*target.Disk{d}
	}
	s := setup{secondPort: other, recovery: nexus.Recovery{Limit: time.Minute, Persist: true}}
	run(t, s, func(t *testing.T, r *rig) {
		r.cut(0)
		err := read(r.Disk, 0)
		check.That(t, err != nil && !errors.Is(err, disk.ErrChanged), "got %v", err)
		r.cut()
		time.Sleep(10 * time.Second)
		check.NoError(t, read(r.Disk, 0))
	})
}

func clone(size, blockSize int) func(*testing.T, *target.Disk) *target.Disk {
	return func(t *testing.T, original *target.Disk) *target.Disk {
		d, _ := testbed.Disk(t, size, target.DiskOptions{BlockSize: blockSize})
		d.CloneOf(original)
		return d
	}
}

func TestADiskThatHasGrownAdmitsALatePath(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		r.served[0].Resize(diskSize / 2)
		found, err := disk.Scan(t.Context(), r.nexuses[0], disk.Config{})
		check.NoError(t, err)
		d := r.addPaths(disk.New(found[0].Info, disk.Config{}))
		r.nexuses[1].Disconnect(errTest)
		check.NoError(t, d.Confirm(t.Context()))
		r.served[0].Resize(diskSize)
		time.Sleep(10 * time.Second)
		check.NoError(t, d.Confirm(t.Context()))
		check.That(t, d.Paths()[1].Status().Ready && d.Info().Size == diskSize/2, "got %+v", d.Paths()[1].Status())
		check.NoError(t, d.Refresh(t.Context()))
		check.Equal(t, d.Info().Size, diskSize)
	})
}

func TestASwapOnEveryPathFailsTheDisk(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		r.served[0].Rename() // only one path hears of it
		r.setFault(once(scsi.OpRead10, func(c *command) bool { return c.fail(scsi.UnitAttention, scsi.LUNsChanged) }))
		_ = read(r.Disk, 0) // the other path may have served it
		testbed.Settle()
		check.ErrorIs(t, write(r.Disk, newer, 0), disk.ErrChanged)
		check.ErrorIs(t, r.Err(), disk.ErrChanged)
		check.Equal(t, len(r.received(scsi.OpWrite10)), 0)
	})
}

func TestWhatCannotBeOneDiskIsRefused(t *testing.T) {
	run(t, setup{luns: 2}, func(t *testing.T, r *rig) {
		_, err := r.AddPath(r.nexuses[0], 1)
		check.ErrorHas(t, err, "cannot be one disk")
		nameless := disk.New(disk.Info{Size: diskSize, BlockSize: blockSize}, disk.Config{})
		defer nameless.Close()
		_, err = nameless.AddPath(r.nexuses[0], 0)
		check.NoError(t, err)
		_, err = nameless.AddPath(r.nexuses[1], 1)
		check.ErrorHas(t, err, "without a WWID")
	})
}

func TestARefusalOfOnePathIsTriedOnTheOther(t *testing.T) {
	for name, refuse := range map[string]fault{
		"conflict":   func(c *command) bool { return c.respond(srp.Rsp{Status: scsi.ReservationConflict}) },
		"protected":  func(c *command) bool { return c.fail(scsi.DataProtect, scsi.WriteProtected) },
		"no LUN":     func(c *command) bool { return c.fail(scsi.IllegalRequest, scsi.LUNNotSupported) },
		"no backend": func(c *command) bool { return c.fail(scsi.NotReady, scsi.CommunicationFailure) },
	} {
		t.Run(name, func(t *testing.T) {
			run(t, setup{}, func(t *testing.T, r *rig) {
				r.setFault(func(c *command) bool { return c.Out && c.port() == 0 && refuse(c) })
				r.writeMany(r.Disk, 10)
				r.setFault(func(c *command) bool { return c.Out && refuse(c) })
				_ = check.ErrorAs[*disk.CommandError](t, write(r.Disk, newer, 0))

				r.served[0].SetAccess(2, scsi.AccessStandby) // which must not turn the refusal into a wait
				r.setFault(func(c *command) bool { return c.Out && c.port() == 0 && refuse(c) })
				if name != "no LUN" {
					check.That(t, !errors.Is(write(r.Disk, newer, 0), disk.ErrStandby), "it has waited for the other port")
				}
			})
		})
	}
}

func TestAPathIsPreparedAtEachLoginBeforeItsIO(t *testing.T) {
	var calls atomic.Int64
	var refusing atomic.Bool
	prepare := func(ctx context.Context, p *disk.Path) error {
		calls.Add(1)
		_, err := p.Do(ctx, disk.Command{CDB: make([]byte, 6)})
		if err == nil && refusing.Load() {
			return errTest
		}
		return err
	}
	run(t, setup{before: func(r *rig) { r.SetPrepare(prepare) }}, func(t *testing.T, r *rig) {
		r.writeMany(r.Disk, 4)
		check.Equal(t, calls.Load(), 2)
		r.received(0)
		refusing.Store(true)
		r.nexuses[1].Disconnect(errTest)
		time.Sleep(10 * time.Second)
		r.writeMany(r.Disk, 10)
		check.Equal(t, r.byPort(scsi.OpWrite10), [2]int{10, 0})
		check.ErrorIs(t, r.Paths()[1].Status().Problem, errTest)
		r.Paths()[0].PrepareAgain()
		check.ErrorIs(t, write(r.Disk, newer, 0), errTest)

		refusing.Store(false)
		check.NoError(t, r.Confirm(t.Context()))
		r.writeMany(r.Disk, 10)
		check.Equal(t, r.byPort(scsi.OpWrite10), [2]int{5, 5})
	})
}

func TestADrainWaitsForTheWritesOfItsPath(t *testing.T) {
	run(t, setup{target: target.Config{Emulate: target.SeparateTaskSets}}, func(t *testing.T, r *rig) {
		port, done := r.holdWrite(10 * time.Second)
		p := r.Paths()[port]
		brief, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		check.ErrorHas(t, p.Drain(brief), "still in flight")
		check.NoError(t, errors.Join(p.Drain(t.Context()), (<-done).err))
		check.That(t, r.byPort(scsi.OpSyncCache10)[port] > 0, "the path has not been flushed")
		check.NoError(t, p.Nexus().Close())
		r.RemovePath(p)
		r.writeMany(r.Disk, 4) // with no barrier, a write in doubt would fail these
	})
}

func TestPrepareAgainCountsDuringAPreparation(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		calls := 0
		r.SetPrepare(func(_ context.Context, p *disk.Path) error {
			calls++
			if calls == 1 {
				p.PrepareAgain()
			}
			return nil
		})
		r.Paths()[0].PrepareAgain()
		check.NoError(t, r.Confirm(t.Context()))
		check.Equal(t, calls, 2)
	})
}
