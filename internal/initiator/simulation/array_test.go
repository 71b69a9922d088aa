package simulation

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/testutil/volatile"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
)

var errWrongDisk = errors.New("the host has used another disk")

// array is the disk behind its target ports, which know nothing of each other's channels.
type array struct {
	*world
	// other is a disk of the same size, to which the last path can be moved.
	other *volatile.Disk
	ports []*target.Target // by path; nil for the second address of a port

	mu       sync.Mutex
	moved    bool
	channels map[*target.Channel]*channelState
	// traps wait for a command, in order.
	traps []trap
	// hold is the delay for the next command that changes the disk.
	hold time.Duration
}

type channelState struct {
	port   int
	number int
	// losses is how many power losses the channel has been told of.
	losses int
}

// command is one that has reached the target.
type command struct {
	srp.Cmd
	ch   *target.Channel
	port int
	iu   []byte
}

// trap sees commands until it reports that it has sprung. It may take that command.
type trap func(*command) (sprung, taken bool)

func (c *command) respond(status scsi.Status, sense *scsi.Sense) bool {
	rsp := srp.Rsp{Tag: c.Tag, Credits: 1, Status: status}
	if sense != nil {
		rsp.Sense = sense.Append(nil)
	}
	_ = c.ch.Send(rsp.Append(nil), nil) // it fails only once the channel has ended
	return true
}

func changesData(cmd *srp.Cmd) bool {
	op := cmd.CDB.Opcode()
	return op == scsi.OpWrite10 || op == scsi.OpWriteSame16 || op == scsi.OpUnmap
}

// identifies reports whether a command only asks what a unit is, or in which state.
func identifies(cmd *srp.Cmd) bool {
	switch cmd.CDB.Opcode() {
	case scsi.OpInquiry, scsi.OpReportLUNs, scsi.OpReadCapacity10, scsi.OpServiceActionIn, scsi.OpModeSense6,
		scsi.OpMaintenanceIn, scsi.OpTestUnitReady:
		return !cmd.Ordered
	}
	return false
}

func newArray(w *world) *array {
	a := &array{
		world: w, other: volatile.New(w.t), ports: make([]*target.Target, w.Paths),
		channels: make(map[*target.Channel]*channelState),
	}
	if w.clone {
		a.other.CloneOf(w.stored.Disk)
	}
	w.stored.NoFUA, w.stored.NoWriteSame = w.NoFUA, w.NoWriteSame
	w.stored.Limits.MaxWriteSame = 8
	w.stored.TPGS = scsi.TPGSImplicit
	if w.ALUA == explicit {
		w.stored.TPGS, w.stored.ActivePassive = scsi.TPGSExplicit, true
	}
	for path := range w.Paths {
		port := w.portOf(path)
		if port != path {
			a.ports[port].Listen(w.bed.Endpoint(testbed.PortIP(path), roce.Config{}))
			continue
		}
		a.serve(port, w.stored)
		if w.ALUA == explicit && port > 0 {
			w.stored.SetAccess(a.group(port), scsi.AccessStandby)
		}
	}
	return a
}

// group returns the ALUA group of a port, or 0.
func (a *array) group(port int) uint16 {
	if a.ALUA == noALUA {
		return 0
	}
	return uint16(port + 1)
}

// entry returns what the host logs in to on a path.
func (s setup) entry(path int) login.Target {
	entry := testbed.PortEntry(path)
	if s.Topology == ownIDs {
		entry.IDExt += srp.Extension(path)
	}
	return entry
}

func (a *array) serve(port int, d *volatile.Disk) {
	cfg := target.Config{
		Emulate: a.emulate, Controllers: testbed.PortGroup(a.group(port), d.Disk), Screen: a.screen,
		Intercept: func(ch *target.Channel, iu []byte) bool { return a.intercept(port, ch, iu) },
		Delay:     a.takeHold,
		Amend:     func(cmd *srp.Cmd, rsp *srp.Rsp) { a.completed(port, d, cmd, rsp) },
	}
	service := &cfg.Controllers[0].Services[0]
	service.IDExt, service.RelativePort = a.entry(port).IDExt, uint16(port+1)
	a.ports[port] = target.Serve(a.bed.Endpoint(testbed.PortIP(port), roce.Config{}), cfg)
}

func (a *array) close() {
	for _, port := range a.ports {
		if port != nil {
			check.NoError(a.t, port.Close())
		}
	}
}

func (a *array) screen(req *srp.LoginReq) *connection.RejectError {
	if req.Multichannel && a.NoMultichannel {
		return target.Refusal(req, srp.RejectMultichannelUnsupported)
	}
	return nil
}

func (a *array) intercept(port int, ch *target.Channel, iu []byte) (taken bool) {
	a.mu.Lock()
	state := a.channels[ch]
	if state == nil {
		state = &channelState{port: port, number: len(a.channels)}
		a.channels[ch] = state
	}
	c := &command{ch: ch, port: port, iu: bytes.Clone(iu)}
	if err := c.Parse(iu); err != nil {
		a.mu.Unlock()
		a.log.detail("port %d, channel %d: task management", port, state.number)
		return false
	}
	a.log.detail("port %d, channel %d: %s", port, state.number, describe(&c.Cmd))
	taken = a.reportPowerOnLocked(c, state) || a.springLocked(c)
	a.mu.Unlock()
	if taken || a.target == nil {
		return taken
	}
	answered := a.target(c)
	if !answered {
		ch.Execute(c.iu)
	}
	return true
}

func describe(cmd *srp.Cmd) string {
	text := fmt.Sprintf("tag %x, %v", uint64(cmd.Tag), cmd.CDB.Opcode())
	switch op := cmd.CDB.Opcode(); {
	case op == scsi.OpRead10 || op == scsi.OpWrite10 || op == scsi.OpWriteSame16:
		return fmt.Sprint(text, " ", spanOf(cmd))
	case op == scsi.OpReserveIn || op == scsi.OpReserveOut:
		return fmt.Sprint(text, " ", cmd.CDB.ServiceAction())
	case cmd.Ordered:
		return text + ", ordered"
	}
	return text
}

func spanOf(cmd *srp.Cmd) span {
	if cmd.CDB.Opcode() == scsi.OpUnmap {
		return wholeDisk
	}
	extent := cmd.CDB.Extent()
	return span{int(extent.LBA) * volatile.BlockSize, int(extent.Blocks) * volatile.BlockSize}
}

// reportPowerOnLocked raises unit attention 29/01 once on each channel after a power loss.
// Telling only the first would not do, as that report can be lost with its channel.
func (a *array) reportPowerOnLocked(c *command, state *channelState) (taken bool) {
	op, losses := c.CDB.Opcode(), a.stored.PowerLosses()
	if state.losses == losses || op == scsi.OpInquiry || op == scsi.OpReportLUNs {
		return false
	}
	state.losses = losses
	return c.respond(scsi.CheckCondition, &scsi.Sense{Key: scsi.UnitAttention, Code: scsi.PowerOn})
}

func (a *array) springLocked(c *command) (taken bool) {
	for i, t := range a.traps {
		sprung, taken := t(c)
		if sprung {
			a.log.event("a trap springs on port %d: %s", c.port, describe(&c.Cmd))
			a.traps = slices.Delete(a.traps, i, i+1)
			return taken
		}
	}
	return false
}

// setTrap adds a trap, which runs under the array's lock.
func (a *array) setTrap(t trap) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.traps = append(a.traps, t)
}

func (a *array) clearTraps() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.traps, a.hold = nil, 0
}

func (a *array) takeHold(*srp.Cmd) time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	hold := a.hold
	a.hold = 0
	return hold
}

// completed checks each write as it lands, so that no later one can hide it.
func (a *array) completed(port int, d *volatile.Disk, cmd *srp.Cmd, rsp *srp.Rsp) {
	d.Completed(cmd, rsp)
	if d == a.other && !identifies(cmd) {
		a.fail(fmt.Errorf("%w: %s", errWrongDisk, describe(cmd)))
		return
	}
	if rsp.Status != scsi.Good {
		var sense scsi.Sense
		_ = sense.Parse(rsp.Sense) // only for the log
		a.log.detail("port %d refuses %s: %v, %v", port, describe(cmd), rsp.Status, sense.Code)
		return
	}
	switch {
	case changesData(cmd):
		a.log.detail("port %d stores %s", port, describe(cmd))
		a.counts.writes[port].Add(1)
		a.fail(a.model.checkCache(spanOf(cmd)))
	case cmd.CDB.Opcode() == scsi.OpMaintenanceOut:
		a.counts.activations.Add(1)
	}
}

// channelsOf returns the open channels of the chosen ports that have carried a command, the oldest first.
func (a *array) channelsOf(chosen func(port int) bool) (open []*target.Channel) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for ch, state := range a.channels {
		if chosen(state.port) && ch.Err() == nil {
			open = append(open, ch)
		}
	}
	slices.SortFunc(open, func(x, y *target.Channel) int { return a.channels[x].number - a.channels[y].number })
	return open
}

func anyPort(int) bool { return true }

func reset(channels ...*target.Channel) {
	for _, ch := range channels {
		ch.Abort(errors.New("reset"))
	}
}

// moveLastPath restarts the last port with the other disk, or back with its own. It needs another port.
func (a *array) moveLastPath(toOther bool) {
	last := a.Paths - 1
	if a.portOf(last) == 0 || toOther == a.moved {
		return
	}
	a.moved = toOther
	check.NoError(a.t, a.ports[last].Close())
	d := a.stored
	if toOther {
		d = a.other
	}
	a.serve(last, d)
}
