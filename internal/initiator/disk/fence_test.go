package disk_test

import (
	"bytes"
	"errors"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/simnet"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

const heldFor = 12 * time.Second

func (r *rig) wantNewerToStay() {
	r.t.Helper()
	check.NoError(r.t, write(r.Disk, newer, 0))
	check.NoError(r.t, r.Sync())
	time.Sleep(2 * heldFor)
	check.That(r.t, bytes.HasPrefix(r.stored(), newer), "a flushed write was lost")
}

func TestOnlyWhatOverlapsAWriteInDoubtWaits(t *testing.T) {
	separate := target.Config{Emulate: target.SeparateTaskSets}
	for name, s := range map[string]setup{
		"one task set": {target: target.Config{Emulate: target.LIO}},
		"SCST":         {target: target.Config{Emulate: target.SCST}, channels: 2},
		"LUN RESET":    {target: separate, channels: 2, recovery: nexus.Recovery{LUNReset: true}},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, s, func(t *testing.T, r *rig) {
				port, held := r.holdWrite(heldFor)
				r.cut(port)
				time.Sleep(2 * time.Second)
				overlapping := start(func() error { return read(r.Disk, 0) })
				partOfIt := start(func() error { return write(r.Disk, newer[:1], 0) })
				time.Sleep(time.Millisecond)
				beside := <-start(func() error {
					return errors.Join(write(r.Disk, newer, 1), write(r.Disk, newer[:1], 1), read(r.Disk, 1), r.Sync())
				})
				check.That(t, beside.err == nil && beside.took < time.Second/10, "the next block: %+v", beside)
				for _, waited := range []timed{<-overlapping, <-partOfIt, <-held} {
					check.That(t, waited.err == nil && waited.took > heldFor*3/4, "got %+v", waited)
				}
				r.wantNewerToStay()
			})
		})
	}
}

// SCST keeps the registration with the old session until that session's writes have ended, and a little longer.
func TestAFlushOutwaitsTheRegistrationOfAnOldSession(t *testing.T) {
	run(t, setup{target: target.Config{Emulate: target.SCST}}, func(t *testing.T, r *rig) {
		r.SetRegistered(true)
		time.Sleep(time.Hour) // so that no link is new
		port, held := r.holdWrite(heldFor)
		freed := time.Now().Add(heldFor + time.Second)
		r.cut(port)
		r.setFault(func(c *command) bool {
			conflicts := c.CDB.Opcode() == scsi.OpSyncCache10 && time.Now().Before(freed)
			return conflicts && c.respond(srp.Rsp{Status: scsi.ReservationConflict})
		})
		time.Sleep(2 * time.Second)
		check.NoError(t, r.Sync())
		check.NoError(t, (<-held).err)
	})
}

func TestTheChannelOfADeadProcessDoesNotKeepTheRegistration(t *testing.T) {
	run(t, setup{target: target.Config{Emulate: target.SCST}}, func(t *testing.T, r *rig) {
		list := scsi.ReserveParameters{ActionKey: 1}
		for _, p := range r.Paths() {
			_, err := p.Do(t.Context(), disk.Command{CDB: cdb(scsi.ReserveOut(scsi.ActionRegister, 0)), Out: list.Append(nil)})
			check.NoError(t, err)
		}
		list = scsi.ReserveParameters{Key: 1}
		const writeExclusiveAllRegistrants = 7
		reserve := cdb(scsi.ReserveOut(scsi.ActionReserve, writeExclusiveAllRegistrants))
		_, err := r.Do(t.Context(), disk.Command{CDB: reserve, Out: list.Append(nil)})
		check.NoError(t, err)
		r.bed.SetFault(func(from, _ netip.Addr, _ []byte) []time.Duration { // the host dies without a word
			if from.As4()[3] == 100 {
				return nil
			}
			return simnet.Pass
		})
		r.Close()

		r.nexuses = nil
		for _, cfg := range r.configs(setup{}, 101) {
			n, err := nexus.Open(t.Context(), cfg)
			check.NoError(t, err)
			t.Cleanup(func() { _ = n.Close() })
			r.nexuses = append(r.nexuses, n)
		}
		next := r.addPaths(disk.New(r.Info(), disk.Config{}))
		next.SetRegistered(true)
		r.served[0].SetAccess(1, scsi.AccessStandby)
		check.NoError(t, write(next, newer, 0))
	})
}

// The path logs in again as a further channel, which closes no old one. The old channel's disconnection is lost.
func TestAFurtherLoginDoesNotShortenThePacketLifetime(t *testing.T) {
	const lifetime = 20 * time.Second
	s := setup{recovery: nexus.Recovery{PacketLifetime: lifetime}, disk: disk.Config{Policy: disk.Failover}}
	run(t, s, func(t *testing.T, r *rig) {
		const sendOnly, sendOnlyDatagram, attributeOffset, dreq = 0x04, 0x64, 12 + 8 + 17, 0x15
		late := true
		r.bed.SetFault(func(_, to netip.Addr, datagram []byte) []time.Duration {
			r.mu.Lock()
			defer r.mu.Unlock()
			switch {
			case datagram[0] == sendOnlyDatagram && datagram[attributeOffset] == dreq:
				return nil
			case datagram[0] == sendOnly && to == testbed.PortIP(0) && late:
				return []time.Duration{lifetime - time.Second}
			}
			return simnet.Pass
		})
		done := start(func() error { return write(r.Disk, older, 0) })
		time.Sleep(1600 * time.Millisecond)
		r.mu.Lock()
		late = false
		r.mu.Unlock()
		check.NoError(t, (<-done).err)
		check.Equal(t, r.reconnects(), 1)
		r.wantNewerToStay()
	})
}

func TestABarrierThroughAnotherDiskDoesNotCount(t *testing.T) {
	other := func(t *testing.T, r *rig) []*target.Disk {
		d := clone(diskSize, blockSize)(t, r.served[0])
		r.served = append(r.served, d)
		return []*target.Disk{d}
	}
	run(t, setup{secondPort: other, disk: disk.Config{Policy: disk.Failover}}, func(t *testing.T, r *rig) {
		_, done := r.holdWrite(heldFor)
		r.setFault(func(c *command) bool { // the swap is announced only when the barrier comes
			if !c.Ordered || c.port() == 0 || r.served[1].WWID() != r.served[0].WWID() {
				return false
			}
			r.served[1].Rename()
			return c.fail(scsi.UnitAttention, scsi.LUNsChanged)
		})
		r.cut(0)
		time.Sleep(5 * time.Second)
		r.cut()
		check.NoError(t, (<-done).err)
		r.wantNewerToStay()
	})
}

func TestTheNextDiskBehindALUNInheritsItsDoubts(t *testing.T) {
	run(t, setup{target: target.Config{Emulate: target.SeparateTaskSets}}, func(t *testing.T, r *rig) {
		port, done := r.holdWrite(heldFor)
		r.nexuses[port].Disconnect(errTest)
		check.ErrorIs(t, (<-done).err, disk.ErrUnfenced)
		r.Close()
		next := r.addPaths(disk.New(r.Info(), disk.Config{}))
		check.ErrorIs(t, write(next, newer, 0), disk.ErrUnfenced)
	})
}

func TestCloseEndsTheWaitForOldPackets(t *testing.T) {
	run(t, setup{recovery: nexus.Recovery{PacketLifetime: time.Hour}}, func(t *testing.T, r *rig) {
		port, done := r.holdWrite(heldFor)
		r.cut(port)
		time.Sleep(time.Minute)
		r.Close()
		result := <-done
		check.That(t, result.took < 2*time.Minute && errors.Is(result.err, net.ErrClosed), "got %+v", result)
	})
}

func TestRefreshWaitsForTheVerdictOnAPredecessorsWrites(t *testing.T) {
	run(t, setup{target: target.Config{Emulate: target.SeparateTaskSets}}, func(t *testing.T, r *rig) {
		r.Close()
		next := r.addPaths(disk.Resume(r.Info(), disk.Config{}, 1, 0))
		check.NoError(t, next.Refresh(t.Context()))
		check.ErrorIs(t, next.WriteErr(), disk.ErrUnfenced)
	})
}

// On SCST, only the oldest channel of the port can write. The target does not notice that it has been cut.
func TestARegisteredDiskMovesBetweenTwoAddressesOfOnePort(t *testing.T) {
	run(t, setup{target: target.Config{Emulate: target.SCST}, onePort: true}, func(t *testing.T, r *rig) {
		const writeExclusiveAllRegistrants = 7
		out := func(cdb scsi.CDB, list scsi.ReserveParameters) {
			_, err := r.Paths()[0].Do(t.Context(), disk.Command{CDB: cdb[:], Out: list.Append(nil)})
			check.NoError(t, err)
		}
		out(scsi.ReserveOut(scsi.ActionRegister, 0), scsi.ReserveParameters{ActionKey: 1})
		out(scsi.ReserveOut(scsi.ActionReserve, writeExclusiveAllRegistrants), scsi.ReserveParameters{Key: 1})
		r.SetRegistered(true)
		for turn := range 4 {
			time.Sleep(12 * time.Second) // so that no link is new
			check.NoError(t, read(r.Disk, 0))
			testbed.Settle()
			r.cut(turn % 2)
			var calls []<-chan timed
			for lba := range int64(4) {
				calls = append(calls, start(func() error { return write(r.Disk, newer, lba) }), start(r.Sync))
			}
			for _, call := range calls {
				check.NoError(t, (<-call).err)
			}
			r.cut()
		}
	})
}
