package nexus

import (
	"slices"
	"sync"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Listener uses one logical unit of a nexus. No method may block, or call the nexus or a link.
type Listener interface {
	// NoteAttention says that the unit may now be another disk, or in another state.
	NoteAttention()
	// NoteSense gets all sense data that names the unit.
	NoteSense(scsi.Sense)
	// NoteLoss says that the link has ended. Its commands have been recorded, and there is no new link yet.
	NoteLoss()
	// NoteState says that the nexus has changed its state.
	NoteState()
	// Present reports whether the target had the unit when it was last asked.
	Present() bool
	// Confirmed reports whether the unit has shown the listener's disk since it could last have changed.
	Confirmed() bool
	// Multipath reports whether the disk has other paths.
	Multipath() bool
}

// units has the listeners of each LUN. Its slices are replaced, never changed.
type units struct {
	mu        sync.Mutex
	listeners map[scsi.LUN][]Listener
}

// Listen adds a listener to a unit.
func (n *Nexus) Listen(lun scsi.LUN, l Listener) {
	u := &n.units
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.listeners == nil {
		u.listeners = make(map[scsi.LUN][]Listener)
	}
	u.listeners[lun] = append(slices.Clip(u.listeners[lun]), l)
}

// Unlisten removes one.
func (n *Nexus) Unlisten(lun scsi.LUN, l Listener) {
	u := &n.units
	u.mu.Lock()
	defer u.mu.Unlock()
	rest := slices.DeleteFunc(slices.Clone(u.listeners[lun]), func(other Listener) bool { return other == l })
	if len(rest) == 0 {
		delete(u.listeners, lun)
		return
	}
	u.listeners[lun] = rest
}

// Listeners returns those of a unit. It has several if several disks have been behind it.
func (n *Nexus) Listeners(lun scsi.LUN) []Listener {
	n.units.mu.Lock()
	defer n.units.mu.Unlock()
	return n.units.listeners[lun]
}

// InUse reports whether any unit has a listener.
func (n *Nexus) InUse() bool {
	n.units.mu.Lock()
	defer n.units.mu.Unlock()
	return len(n.units.listeners) > 0
}

func (u *units) all() (all []Listener) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, listeners := range u.listeners {
		all = append(all, listeners...)
	}
	return all
}

func (u *units) noteLoss() {
	for _, l := range u.all() {
		l.NoteLoss()
	}
}

func (u *units) noteState() {
	for _, l := range u.all() {
		l.NoteState()
	}
}

// NoteSense passes sense data on to the listeners. It also takes what another channel with
// the same port IDs has received, since a target may report a unit attention on only one.
func (n *Nexus) NoteSense(lun scsi.LUN, sense scsi.Sense) {
	for _, l := range n.Listeners(lun) {
		l.NoteSense(sense)
	}
	if sense.Key != scsi.UnitAttention {
		return
	}
	for _, l := range n.units.all() { // a target may tell only one unit that its LUNs have changed
		l.NoteAttention()
	}
}

// hooks is a nexus as its channels see it.
type hooks struct{ *Nexus }

func (h hooks) MayCarryData() bool { return !h.noImmediateData.Load() }

func (h hooks) NoteStall() {
	if r := h.cfg.Recovery; r != nil && r.NotifyStall != nil {
		r.NotifyStall()
	}
}

// ProbeLUN returns a unit that exists, or else LUN 0. Linux's target logs each command to a LUN that it lacks.
func (h hooks) ProbeLUN() scsi.LUN {
	h.units.mu.Lock()
	defer h.units.mu.Unlock()
	for lun, listeners := range h.units.listeners {
		if slices.ContainsFunc(listeners, Listener.Present) {
			return lun
		}
	}
	return scsi.LUN{}
}

// MayReset allows a reset only for a disk with one channel. On its other channels, commands
// would end without a response. A new login works there, and its fence may still send a reset.
// It also spares a unit that has not shown the disk that is expected there.
func (h hooks) MayReset(lun scsi.LUN) bool {
	listeners := h.Listeners(lun)
	if len(listeners) > 0 && !slices.ContainsFunc(listeners, Listener.Confirmed) {
		return false
	}
	return h.cfg.Recovery.LUNReset && h.Channels() == 1 && !slices.ContainsFunc(listeners, Listener.Multipath)
}
