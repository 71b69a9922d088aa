package ioc

import (
	"slices"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/mad"
)

// EventKind says what has happened.
type EventKind uint8

// The kinds.
const (
	// Added is a target that has appeared.
	Added EventKind = 1 + iota
	// Removed is one that has gone.
	Removed
	// Failed is a failure that may hide targets. It is not repeated while it lasts.
	Failed
)

// Event is a change that a watch has seen.
type Event struct {
	Kind EventKind
	// Target is set unless Kind is Failed, and Err only then.
	Target Target
	Err    *ScanError
}

// targetID identifies a target across scans.
// It leaves out the LID and the profile, which may change while a target stays.
type targetID struct {
	gid     mad.GID
	pkey    mad.PKey
	ioc     mad.GUID
	idExt   Extension
	service connection.ServiceID
}

func (t Target) id() targetID {
	return targetID{t.Addr.GID, t.Addr.PKey, t.Controller.GUID, t.Service.IDExt, t.Service.ID}
}

// inventory is what has been reported of one local port. It turns scans into events.
type inventory struct {
	emit     func(Event)
	targets  map[targetID]Target
	failures map[string]mad.Addr // by their text
}

func newInventory(emit func(Event)) *inventory {
	return &inventory{emit, make(map[targetID]Target), make(map[string]mad.Addr)}
}

// ports returns the LID and the GID of each port that has a target, as traps name them.
func (i *inventory) ports() map[mad.Addr]bool {
	ports := make(map[mad.Addr]bool)
	for _, t := range i.targets {
		ports[mad.Addr{LID: t.Addr.LID}], ports[mad.Addr{GID: t.Addr.GID}] = true, true
	}
	return ports
}

// pass is one scan, of the subnet or of some ports.
type pass struct {
	*inventory
	seen   map[targetID]bool
	failed map[string]bool
	unsure []mad.Addr
}

func (i *inventory) begin() *pass {
	return &pass{inventory: i, seen: make(map[targetID]bool), failed: make(map[string]bool)}
}

func (p *pass) add(f finding) {
	for _, t := range f.targets {
		if _, known := p.targets[t.id()]; !known {
			p.emit(Event{Kind: Added, Target: t})
		}
		p.targets[t.id()], p.seen[t.id()] = t, true
	}
	for _, err := range f.failures {
		p.fail(err)
	}
}

func (p *pass) fail(err *ScanError) {
	if _, known := p.failures[err.Error()]; !known {
		p.emit(Event{Kind: Failed, Err: err})
	}
	p.failures[err.Error()] = err.Addr
	p.failed[err.Error()] = true
	p.unsure = append(p.unsure, err.Addr)
}

func everything(mad.Addr) bool { return true }

// end removes what the pass should have seen and has not.
func (p *pass) end(scope func(mad.Addr) bool) {
	for id, t := range p.targets {
		unsure := func(a mad.Addr) bool { return a.GID == t.Addr.GID || a.GID == mad.GID{} && a.LID == t.Addr.LID }
		if !p.seen[id] && scope(t.Addr) && !slices.ContainsFunc(p.unsure, unsure) {
			delete(p.targets, id)
			p.emit(Event{Kind: Removed, Target: t})
		}
	}
	for text, addr := range p.failures {
		if !p.failed[text] && scope(addr) {
			delete(p.failures, text)
		}
	}
}
