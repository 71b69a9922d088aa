package target

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// maxRegistrations is our choice: it bounds what initiators can make a disk remember.
const maxRegistrations = 1024

var (
	invalidRelease = &scsi.Sense{Key: scsi.IllegalRequest, Code: scsi.InvalidRelease}
	tooManyKeys    = &scsi.Sense{Key: scsi.IllegalRequest, Code: scsi.TooManyRegistrations}
	// unknownRegistrant is what Linux's target answers to an unregistered nexus, where SPC has a conflict.
	unknownRegistrant = &scsi.Sense{Key: scsi.NotReady, Code: scsi.CommunicationFailure}
)

// registrant returns the nexus whose registration serves the channel. That is none, for a later channel on SCST.
func (ch *Channel) registrant(d *Disk) nexus {
	if ch.emulation() == SCST && d.users.oldest(ch.nexus()) != ch {
		return nexus{}
	}
	return ch.nexus()
}

// reservations is a disk's persistent reservation and registrations, as in SPC-4. It lasts until the disk is closed.
type reservations struct {
	// reserved says that kind is not 0, so that commands on an unreserved disk need no lock.
	reserved atomic.Bool

	mu         sync.Mutex
	generation uint32
	keys       map[nexus]scsi.ReservationKey
	kind       scsi.ReservationType
	holder     nexus // unless all registrants hold it
	persists   bool  // APTPL
}

// Restart does to the reservations what a power loss does. It removes them, unless the last registration had APTPL
// set. The generation starts again from 0.
func (d *Disk) Restart() {
	r := &d.reservations
	r.mu.Lock()
	defer r.mu.Unlock()
	r.generation = 0
	if !r.persists {
		clear(r.keys)
		r.set(0, nexus{})
	}
}

// Keys returns the registered keys in order, one for each nexus.
func (d *Disk) Keys() []scsi.ReservationKey {
	r := &d.reservations
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Sorted(maps.Values(r.keys))
}

// conflicts reports whether the reservation forbids the command.
func (t *task) conflicts(d *Disk) bool {
	r := &d.reservations
	if !r.reserved.Load() {
		return false
	}
	from := t.ch.registrant(d)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.kind == 0 || r.holds(from) || r.kind.AdmitsRegistrants() && r.keys[from] != 0 {
		return false
	}
	switch t.cmd.CDB.Opcode() {
	case scsi.OpRead10, scsi.OpRead16, scsi.OpModeSense6:
		return !r.kind.AdmitsReaders()
	case scsi.OpReadCapacity10, scsi.OpServiceActionIn:
		return t.ch.emulation() == LIO && !r.kind.AdmitsReaders()
	case scsi.OpSyncCache10, scsi.OpSyncCache16:
		// Linux's target lets an unregistered reader send whatever carries no data.
		return t.ch.emulation() != LIO || !r.kind.AdmitsReaders() || r.keys[from] != 0
	case scsi.OpWrite10, scsi.OpWrite16, scsi.OpWriteSame16, scsi.OpUnmap, scsi.OpLogSelect, scsi.OpMaintenanceOut:
		return true
	}
	return false
}

// report returns the answer to PERSISTENT RESERVE IN, or nil for an action that we do not have.
func (r *reservations) report(action uint8) []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch action {
	case scsi.ActionReadKeys:
		keys := scsi.RegisteredKeys{Generation: r.generation, Keys: slices.Sorted(maps.Values(r.keys))}
		return keys.Append(nil)
	case scsi.ActionReadReservation:
		reservation := scsi.Reservation{Generation: r.generation, Type: r.kind}
		if !r.kind.HeldByAll() {
			reservation.Key = r.keys[r.holder]
		}
		return reservation.Append(nil)
	case scsi.ActionReadFullStatus:
		status := scsi.FullStatus{Generation: r.generation}
		for n, key := range r.keys {
			registrant := scsi.Registrant{Key: key, Holder: r.holds(n), Port: n.port.relative, Initiator: n.initiator}
			status.Registrants = append(status.Registrants, registrant)
		}
		return status.Append(nil)
	case scsi.ActionReportCapabilities:
		capabilities := scsi.ReserveCapabilities{AllPorts: true, CanPersist: true, Persists: r.persists}
		return capabilities.Append(nil)
	}
	return nil
}

// reserveCommand is one PERSISTENT RESERVE OUT and its result.
type reserveCommand struct {
	scsi.ReserveParameters
	// from is the sender's [Channel.registrant].
	from      nexus
	action    uint8
	kind      scsi.ReservationType
	emulation Emulation
	// covered is the nexuses that a registration is for: the sender's or, with ALL_TG_PT, its initiator's on each port.
	covered []nexus

	// conflict and sense each say that the command has failed, and changed nothing.
	conflict bool
	sense    *scsi.Sense
	// notices has the unit attention that each other nexus is to get.
	notices map[nexus]attention
}

// apply runs c. The methods below it need the lock.
func (r *reservations) apply(c *reserveCommand) {
	r.mu.Lock()
	defer r.mu.Unlock()
	own := r.keys[c.from]
	switch {
	case c.action == scsi.ActionRegisterAndIgnore, c.action == scsi.ActionRegister && c.Key == own:
		r.register(c)
	case own == 0 && r.kind == 0 && c.action != scsi.ActionRegister && c.emulation == LIO:
		c.sense = unknownRegistrant
	case own == 0 || c.Key != own:
		c.conflict = true
	case c.action == scsi.ActionReserve:
		r.reserve(c)
	case c.action == scsi.ActionRelease:
		r.release(c)
	case c.action == scsi.ActionClear:
		r.notifyOthers(c, attentionReservationPreempted)
		clear(r.keys)
		r.set(0, nexus{})
		r.generation++
	default:
		r.preempt(c)
	}
}

func (r *reservations) holds(n nexus) bool {
	if r.kind.HeldByAll() {
		return r.keys[n] != 0
	}
	return r.kind != 0 && r.holder == n
}

func (r *reservations) set(kind scsi.ReservationType, holder nexus) {
	r.kind, r.holder = kind, holder
	r.reserved.Store(kind != 0)
}

func (r *reservations) notifyOthers(c *reserveCommand, a attention) {
	for n := range r.keys {
		if n != c.from {
			c.notices[n] = a
		}
	}
}

// end removes the reservation. If that admitted the other registrants, they are told.
func (r *reservations) end(c *reserveCommand) {
	if r.kind.AdmitsRegistrants() {
		r.notifyOthers(c, attentionReservationReleased)
	}
	r.set(0, nexus{})
}

// register adds, changes or, with an action key of 0, removes the sender's registration.
func (r *reservations) register(c *reserveCommand) {
	registered := r.keys[c.from] != 0
	// Linux's target counts each key that it stores. The standard counts commands.
	var stored uint32
	switch {
	case c.ActionKey == 0 && registered:
		for _, n := range c.covered {
			r.unregister(c, n)
		}
	case c.ActionKey == 0:
	case registered && c.emulation.isReal(): // they ignore ALL_TG_PT here
		r.keys[c.from] = c.ActionKey
		stored = 1
	case !registered && len(r.keys)+len(c.covered) > maxRegistrations:
		c.sense = tooManyKeys
		return
	default:
		if r.keys == nil {
			r.keys = make(map[nexus]scsi.ReservationKey)
		}
		for _, n := range c.covered {
			if r.keys[n] == 0 || c.emulation != SCST { // which answers GOOD on a later channel, and changes nothing
				r.keys[n] = c.ActionKey
				stored++
			}
		}
	}
	r.persists = c.Flags&scsi.RegisterPersistently != 0
	if c.emulation == LIO {
		r.generation += stored
		return
	}
	r.generation++
}

func (r *reservations) unregister(c *reserveCommand, n nexus) {
	lastHolder := r.holds(n) && (!r.kind.HeldByAll() || len(r.keys) == 1)
	if lastHolder {
		r.end(c)
	}
	delete(r.keys, n)
}

func (r *reservations) reserve(c *reserveCommand) {
	switch {
	case !c.kind.Valid():
		c.sense = invalidField
	case r.kind == 0:
		r.set(c.kind, c.from)
	case !r.holds(c.from) || r.kind != c.kind:
		c.conflict = true
	}
}

func (r *reservations) release(c *reserveCommand) {
	switch {
	case !r.holds(c.from): // which is no error
	case r.kind != c.kind:
		c.sense = invalidRelease
	default:
		r.end(c)
	}
}

// preempt removes the other registrations that have the action key. If that key names the holder, the sender
// also gets the reservation. A key of 0 names all registrants, but only if they all hold it.
func (r *reservations) preempt(c *reserveCommand) {
	all := r.kind.HeldByAll() && c.ActionKey == 0
	takesOver := all || r.kind != 0 && !r.kind.HeldByAll() && c.ActionKey == r.keys[r.holder]
	switch {
	case c.ActionKey == 0 && !all:
		c.sense = invalidParameter
		return
	case takesOver && !c.kind.Valid():
		c.sense = invalidField
		return
	case !all && !slices.Contains(slices.Collect(maps.Values(r.keys)), c.ActionKey):
		c.conflict = true
		return
	}
	for n, key := range r.keys {
		if n != c.from && (all || key == c.ActionKey) {
			delete(r.keys, n)
			c.notices[n] = attentionRegistrationPreempted
		}
	}
	if takesOver {
		if c.kind != r.kind {
			r.notifyOthers(c, attentionReservationReleased)
		}
		r.set(c.kind, c.from)
	}
	r.generation++
}

// reserveOut runs PERSISTENT RESERVE OUT. It has neither REGISTER AND MOVE nor SPEC_I_PT.
func (t *task) reserveOut(d *Disk) {
	c := reserveCommand{
		from: t.ch.registrant(d), action: t.cmd.CDB.ServiceAction(), kind: t.cmd.CDB.ReservationType(),
		emulation: t.ch.emulation(), notices: make(map[nexus]attention),
	}
	if c.action > scsi.ActionRegisterAndIgnore {
		t.finish(invalidField)
		return
	}
	err := c.Parse(t.buf.B)
	if err != nil || !t.cmd.Out || c.Flags&^(scsi.RegisterPersistently|scsi.RegisterOnAllPorts) != 0 {
		t.finish(invalidParameter)
		return
	}
	for _, p := range d.ports.list() {
		if p == t.ch.port || c.Flags&scsi.RegisterOnAllPorts != 0 {
			c.covered = append(c.covered, nexus{t.ch.Login.Initiator, p})
		}
	}
	d.reservations.apply(&c)
	if c.conflict {
		t.rsp.Status = scsi.ReservationConflict
	}
	d.announce(&c)
	afterTasks(d.aborted(&c), func(other *task) bool { return other.abortForOther(d) }, func() {
		t.respond(scsi.ReserveParametersLen, c.sense)
		t.release()
	})
}

// announce raises the unit attentions that c has caused.
func (d *Disk) announce(c *reserveCommand) {
	for _, l := range d.listeners() {
		n := l.nexus
		if l.channel != nil {
			n = l.channel.registrant(d)
		}
		if notice, ok := c.notices[n]; ok {
			l.pending.raise(notice)
		}
	}
}

// aborted returns the channels whose tasks c aborts.
func (d *Disk) aborted(c *reserveCommand) []*Channel {
	if c.action != scsi.ActionPreemptAndAbort {
		return nil
	}
	return slices.DeleteFunc(d.users.list(), func(ch *Channel) bool {
		return c.notices[ch.registrant(d)] != attentionRegistrationPreempted
	})
}
