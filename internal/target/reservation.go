package target

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

// maxRegistrations is our choice: it bounds what initiators can make a disk remember.
const maxRegistrations = 1024

var (
	invalidRelease = &scsi.Sense{Key: scsi.IllegalRequest, Code: scsi.InvalidRelease}
	tooManyKeys    = &scsi.Sense{Key: scsi.IllegalRequest, Code: scsi.TooManyRegistrations}
)

// nexus names an I_T nexus. Its registration outlives its channels.
type nexus struct {
	initiator, target srp.PortID
	portGroup         uint16
}

func (ch *Channel) nexus() nexus { return nexus{ch.Login.Initiator, ch.Login.Target, ch.portGroup} }

// reservations is a disk's persistent reservation and registrations, as in SPC-4. It lasts until the disk is closed.
type reservations struct {
	// reserved says that kind is not 0, so that commands on an unreserved disk need no lock.
	reserved atomic.Bool

	mu         sync.Mutex
	generation uint32
	keys       map[nexus]scsi.ReservationKey
	kind       scsi.ReservationType
	holder     nexus // unless all registrants hold it
}

// conflicts reports whether the reservation forbids a command.
func (r *reservations) conflicts(ch *Channel, op scsi.Opcode) bool {
	if !r.reserved.Load() {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	from := ch.nexus()
	if r.kind == 0 || r.holds(from) || r.kind.AdmitsRegistrants() && r.keys[from] != 0 {
		return false
	}
	switch op {
	case scsi.OpRead10, scsi.OpRead16, scsi.OpModeSense6:
		return !r.kind.AdmitsReaders()
	case scsi.OpWrite10, scsi.OpWrite16, scsi.OpUnmap, scsi.OpSyncCache10, scsi.OpSyncCache16, scsi.OpLogSelect:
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
			registrant := scsi.Registrant{Key: key, Holder: r.holds(n), Port: n.portGroup, Initiator: n.initiator}
			status.Registrants = append(status.Registrants, registrant)
		}
		return status.Append(nil)
	case scsi.ActionReportCapabilities:
		return new(scsi.ReserveCapabilities).Append(nil)
	}
	return nil
}

// reserveCommand is one PERSISTENT RESERVE OUT and its result.
type reserveCommand struct {
	scsi.ReserveParameters
	from   nexus
	action uint8
	kind   scsi.ReservationType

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
	switch {
	case c.ActionKey == 0:
		lastHolder := r.holds(c.from) && (!r.kind.HeldByAll() || len(r.keys) == 1)
		if lastHolder {
			r.end(c)
		}
		delete(r.keys, c.from)
	case r.keys[c.from] == 0 && len(r.keys) == maxRegistrations:
		c.sense = tooManyKeys
		return
	case r.keys == nil:
		r.keys = map[nexus]scsi.ReservationKey{c.from: c.ActionKey}
	default:
		r.keys[c.from] = c.ActionKey
	}
	r.generation++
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

// reserveOut runs PERSISTENT RESERVE OUT. It has neither REGISTER AND MOVE nor any of the parameter list's flags.
func (t *task) reserveOut(d *Disk) {
	c := reserveCommand{
		from: t.ch.nexus(), action: t.cmd.CDB.ServiceAction(), kind: t.cmd.CDB.ReservationType(),
		notices: make(map[nexus]attention),
	}
	if c.action > scsi.ActionRegisterAndIgnore {
		t.finish(invalidField)
		return
	}
	err := c.Parse(t.buf.B)
	if err != nil || !t.cmd.Out || c.Flags != 0 {
		t.finish(invalidParameter)
		return
	}
	d.reservations.apply(&c)
	if c.conflict {
		t.rsp.Status = scsi.ReservationConflict
	}
	var aborted []*Channel
	for _, ch := range d.users.list() {
		notice, ok := c.notices[ch.nexus()]
		if !ok {
			continue
		}
		ch.raise(d, notice)
		if c.action == scsi.ActionPreemptAndAbort && notice == attentionRegistrationPreempted {
			aborted = append(aborted, ch)
		}
	}
	afterTasks(aborted, func(other *task) bool { return other.abortForOther(d) }, func() {
		t.respond(scsi.ReserveParametersLen, c.sense)
		t.release()
	})
}
