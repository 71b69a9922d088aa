package simulation

import (
	"net/netip"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/simnet"
	"github.com/srpinit/srpinit/internal/testutil/volatile"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// fault is something that can happen on a path, or to all of them.
type fault struct {
	name   string
	weight int
	start  func(s *schedule, path int)
}

var faults = []fault{
	{"mend", 4, func(s *schedule, path int) { s.net.set(path, nil) }},
	{"mend all", 3, func(s *schedule, _ int) { s.net.mendAll() }},
	{"cut", 4, func(s *schedule, path int) { s.net.set(path, cut) }},
	{"cut all", 2, (*schedule).cutAll},
	{"lose the answers", 2, func(s *schedule, path int) { s.net.set(path, delay(simnet.Latency, lost)) }},
	{"hold the packets back", 3, func(s *schedule, path int) { s.net.set(path, delay(upTo(s.random, lifetime), lost)) }},
	{"hold the packets back, from a write on", 5, (*schedule).holdPacketsOfWrite},
	{"slow down", 3, func(s *schedule, path int) {
		s.net.set(path, delay(upTo(s.random, 300*time.Millisecond), upTo(s.random, 300*time.Millisecond)))
	}},
	{"lose, repeat and reorder", 3, func(s *schedule, path int) {
		s.net.set(path, simnet.Chaos(s.random.Uint64(), 0.1*s.random.Float64()))
	}},
	{"lose large packets", 1, func(s *schedule, path int) { s.net.set(path, loseLarge) }},
	{"reset the port", 2, func(s *schedule, path int) {
		reset(s.array.channelsOf(func(port int) bool { return port == s.portOf(path) })...)
	}},
	{"reset a channel", 2, (*schedule).resetChannel},
	{"hold a write", 3, func(s *schedule, _ int) { s.holdWrite(func(*command) {}) }},
	{"hold a write, and cut its path", 5, func(s *schedule, _ int) {
		s.holdWrite(func(c *command) { s.net.set(c.port, cut) })
	}},
	{"hold a write, and kill the host", 2, (*schedule).killUnderWrite},
	{"cut the path of a command", 4, (*schedule).cutUnderCommand},
	{"swallow a command", 3, func(s *schedule, _ int) {
		s.array.setTrap(func(*command) (sprung, taken bool) { return true, true })
	}},
	{"be busy", 1, (*schedule).refuseCommand},
	{"lose power", 2, (*schedule).losePower},
	{"change the access states", 9, (*schedule).changeAccess},
	{"move the last path to another disk, or back", 2, func(s *schedule, _ int) { s.array.moveLastPath(!s.array.moved) }},
	{"drain", 2, func(s *schedule, path int) { s.host.drain(path, false) }},
	{"remove", 3, func(s *schedule, path int) {
		s.host.drain(path, path > 0) // a disk fails for good if it has only paths to another one
	}},
	{"add all paths", 2, (*schedule).addAll},
	{"kill the host", 2, func(s *schedule, _ int) { s.restart(true) }},
	{"stop the host", 1, func(s *schedule, _ int) { s.restart(false) }},
}

// disturb starts one of some faults.
func (s *schedule) disturb(choices []fault) {
	total := 0
	for _, f := range choices {
		total += f.weight
	}
	roll, path := s.random.IntN(total), s.random.IntN(s.Paths)
	for _, f := range choices {
		roll -= f.weight
		if roll < 0 {
			s.log.event("%s (path %d)", f.name, path)
			f.start(s, path)
			s.noteService()
			return
		}
	}
}

func (s *schedule) cutAll(int) {
	for path := range s.Paths {
		s.net.set(path, cut)
	}
}

func (s *schedule) addAll(int) {
	for path := range s.Paths {
		s.host.add(path)
	}
}

func (s *schedule) resetChannel(int) {
	channels, roll := s.array.channelsOf(anyPort), s.random.Int()
	if len(channels) > 0 {
		reset(channels[roll%len(channels)])
	}
}

// holdWrite has the disk hold the next write, perhaps for longer than the host waits for late packets.
func (s *schedule) holdWrite(then func(*command)) {
	hold := upTo(s.random, 3*lifetime)
	s.array.setTrap(func(c *command) (sprung, taken bool) {
		if changesData(&c.Cmd) {
			s.array.hold = hold
			then(c)
		}
		return changesData(&c.Cmd), false
	})
}

// holdPacketsOfWrite lets the next write arrive late. Any other packet that is held back first would end the channel
// before that write was sent.
func (s *schedule) holdPacketsOfWrite(path int) {
	late, holding := delay(lifetime-upTo(s.random, lifetime/2), lost), false
	s.net.set(path, func(from, to netip.Addr, datagram []byte) []time.Duration {
		holding = holding || from == hostIP && len(datagram) > volatile.BlockSize
		if holding {
			return late(from, to, datagram)
		}
		return simnet.Pass
	})
}

func (s *schedule) killUnderWrite(int) {
	held := make(chan struct{})
	s.holdWrite(func(*command) { close(held) })
	select {
	case <-held:
	case <-time.After(time.Second):
	}
	time.Sleep(time.Millisecond)
	s.restart(true)
}

// cutUnderCommand lets a command of the recovery, or a flush, run with no answer.
func (s *schedule) cutUnderCommand(int) {
	op := pick(s.random, scsi.OpSyncCache10, scsi.OpSyncCache10, scsi.OpInquiry, scsi.OpModeSense6, scsi.OpLogSelect,
		scsi.OpMaintenanceIn, scsi.OpMaintenanceOut, scsi.OpReserveIn, scsi.OpReserveOut)
	answers := pick(s.random, lost, upTo(s.random, time.Second))
	s.array.setTrap(func(c *command) (sprung, taken bool) {
		sprung = c.CDB.Opcode() == op || op == scsi.OpLogSelect && c.Ordered
		if sprung {
			s.net.set(c.port, delay(simnet.Latency, answers))
		}
		return sprung, false
	})
}

func (s *schedule) refuseCommand(int) {
	status := pick(s.random, scsi.Busy, scsi.TaskSetFull, scsi.TaskAborted)
	s.array.setTrap(func(c *command) (sprung, taken bool) { return true, c.respond(status, nil) })
}

// losePower drops the disk's cache and ends every channel. Writes that the disk holds still land later.
func (s *schedule) losePower(int) {
	synctest.Wait() // so that no command is half done
	s.model.losePower(s.random)
	reset(s.array.channelsOf(anyPort)...)
}

// changeAccess gives each port another state, one after the other, perhaps with a while in transition.
// In the end the port of the path is active, unless only the host can make it so.
func (s *schedule) changeAccess(path int) {
	set := func(path int, state scsi.AccessState) {
		s.log.event("  port %d gets the state %d", s.portOf(path), state)
		s.stored.SetAccess(s.array.group(s.portOf(path)), state)
		s.noteService()
	}
	switch {
	case s.ALUA == noALUA:
		return
	case s.ALUA == explicit && s.Paths > 1:
		set(path, scsi.AccessStandby)
		return
	case s.ALUA == explicit:
		return
	}
	if oneIn(s.random, 2) {
		for each := range s.Paths {
			set(each, scsi.AccessTransitioning)
		}
		time.Sleep(upTo(s.random, 2*time.Second))
	}
	for _, each := range s.random.Perm(s.Paths) {
		state := pick(s.random, scsi.AccessOptimized, scsi.AccessOptimized, scsi.AccessNonOptimized)
		if s.portOf(each) != s.portOf(path) {
			state = pick(s.random, state, scsi.AccessStandby, scsi.AccessStandby, scsi.AccessUnavailable, scsi.AccessOffline)
		}
		set(each, state)
		time.Sleep(upTo(s.random, pick(s.random, time.Microsecond, 200*time.Millisecond)))
	}
}
