package reservation_test

import (
	"context"
	"errors"
	"maps"
	"slices"
	"testing"

	"github.com/srpinit/srpinit/internal/reservation"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

const ours, theirs, third scsi.ReservationKey = 0xa, 0xb, 0xc

// unit is a disk's registrations, by nexus.
type unit struct {
	generation uint32
	keys       map[string]scsi.ReservationKey
	kind       scsi.ReservationType
	holder     string
	persists   bool
}

func (u *unit) run(nexus string, cdb scsi.CDB, out []byte) reservation.Reply {
	if cdb.Opcode() == scsi.OpInquiry {
		page := scsi.VPD{Page: scsi.PageIdentification, Body: scsi.AppendPortDesignators(nil, uint16(nexus[0]), 1)}
		return reservation.Reply{Data: page.Append(nil)}
	}
	if cdb.Opcode() == scsi.OpReserveIn {
		return reservation.Reply{Data: u.report(cdb)}
	}
	var list scsi.ReserveParameters
	if list.Parse(out) != nil || !u.change(nexus, cdb, list) {
		return reservation.Reply{Status: scsi.ReservationConflict}
	}
	return reservation.Reply{}
}

func (u *unit) report(cdb scsi.CDB) (data []byte) {
	switch cdb.ServiceAction() {
	case scsi.ActionReadKeys:
		data = (&scsi.RegisteredKeys{Generation: u.generation, Keys: slices.Collect(maps.Values(u.keys))}).Append(nil)
	case scsi.ActionReadReservation:
		data = (&scsi.Reservation{Generation: u.generation, Type: u.kind, Key: u.keys[u.holder]}).Append(nil)
	default:
		data = (&scsi.ReserveCapabilities{CanPersist: true, Persists: u.persists}).Append(nil)
	}
	return data[:min(len(data), int(cdb.AllocationLen()))]
}

func (u *unit) change(nexus string, cdb scsi.CDB, list scsi.ReserveParameters) bool {
	action, own := cdb.ServiceAction(), u.keys[nexus]
	switch {
	case action == scsi.ActionRegisterAndIgnore, action == scsi.ActionRegister && list.Key == own:
		u.keys[nexus], u.persists = list.ActionKey, list.Flags&scsi.RegisterPersistently != 0
		maps.DeleteFunc(u.keys, func(_ string, key scsi.ReservationKey) bool { return key == 0 })
	case own == 0 || list.Key != own:
		return false
	case action == scsi.ActionReserve:
		if u.kind == 0 {
			u.kind, u.holder = cdb.ReservationType(), nexus
		}
		return u.holder == nexus
	case action == scsi.ActionRelease:
		if u.holder == nexus {
			u.kind, u.holder = 0, ""
		}
		return true
	case action == scsi.ActionClear:
		clear(u.keys)
	default:
		if u.keys[u.holder] == list.ActionKey {
			u.kind, u.holder = cdb.ReservationType(), nexus
		}
		maps.DeleteFunc(u.keys, func(n string, key scsi.ReservationKey) bool { return n != nexus && key == list.ActionKey })
	}
	if u.keys[u.holder] == 0 {
		u.kind, u.holder = 0, ""
	}
	u.generation++
	return true
}

// link is one of the host's paths. Two may have one nexus, as under one ACL of Linux's target.
type link struct {
	name, nexus string
	up, inUse   bool
	// behindOlder says that its nexus still has a channel of a dead process.
	behindOlder bool
}

// host has a disk, on which another host has the key theirs.
type host struct {
	t *testing.T
	unit
	store reservation.Store
	links []*link
	// scst lets a registration serve only the first path of its nexus that is up.
	scst bool
	// intercept stands between the host and the unit. It may call run at any time, or never.
	intercept func(run func() reservation.Reply) (reservation.Reply, error)
}

// newHost has a path for each nexus, named a, b and so on. All are in use.
func newHost(t *testing.T, nexuses ...string) *host {
	h := &host{t: t, store: reservation.StoreIn(t.TempDir())}
	h.keys = map[string]scsi.ReservationKey{"other": theirs}
	for i, nexus := range nexuses {
		h.links = append(h.links, &link{name: string(rune('a' + i)), nexus: nexus, up: true, inUse: true})
	}
	return h
}

func (h *host) path(l *link) reservation.Path {
	send := func(_ context.Context, cdb scsi.CDB, out []byte) (reservation.Reply, error) {
		run := func() reservation.Reply {
			if cdb.Opcode() == scsi.OpReserveOut && cdb.ServiceAction() != scsi.ActionRegisterAndIgnore && !h.serves(l) {
				return reservation.Reply{Status: scsi.ReservationConflict}
			}
			return h.run(l.nexus, cdb, out)
		}
		switch {
		case !l.up:
			return reservation.Reply{}, reservation.ErrNotSent
		case h.intercept != nil:
			return h.intercept(run)
		}
		return run(), nil
	}
	return reservation.Path{
		Name: "srp0", Unit: "unit", Address: l.name, Up: l.up, InUse: l.inUse, Send: send,
		EvictOlder: func() { l.behindOlder = false },
	}
}

func (h *host) serves(l *link) bool {
	first := slices.IndexFunc(h.links, func(other *link) bool { return other.up && other.nexus == l.nexus })
	return !h.scst || first < 0 || h.links[first] == l && !l.behindOlder
}

func (h *host) disk() reservation.Disk {
	return reservation.Disk{WWID: "naa.1", Paths: func() (paths []reservation.Path) {
		for _, l := range h.links {
			paths = append(paths, h.path(l))
		}
		return paths
	}}
}

func (h *host) link(name rune) *link { return h.links[name-'a'] }

func (h *host) cut(names string) {
	for _, name := range names {
		h.link(name).up, h.link(name).inUse = false, false
	}
}

// logIn brings a path back, and puts it in use if it is admitted.
func (h *host) logIn(name rune) error {
	l := h.link(name)
	l.up = true
	err := h.store.Admit(h.t.Context(), h.disk(), h.path(l).ID())
	l.inUse = err == nil
	return err
}

func (h *host) try(r reservation.Request) error {
	_, err := h.store.Run(h.t.Context(), h.disk(), r)
	return err
}

func (h *host) must(r reservation.Request) reservation.Status {
	h.t.Helper()
	status, err := h.store.Run(h.t.Context(), h.disk(), r)
	check.NoError(h.t, err)
	return status
}

func (h *host) register() reservation.Status {
	h.t.Helper()
	return h.must(reservation.Request{Action: reservation.Register, Key: ours})
}

// fence is the other host's preemption.
func (h *host) fence() {
	cdb := scsi.ReserveOut(scsi.ActionPreemptAndAbort, reservation.DefaultType)
	h.change("other", cdb, scsi.ReserveParameters{Key: theirs, ActionKey: ours})
}

// join is a third host's registration.
func (h *host) join() {
	h.change("third", scsi.ReserveOut(scsi.ActionRegisterAndIgnore, 0), scsi.ReserveParameters{ActionKey: third})
}

// registered returns the names of the paths that have our key.
func (h *host) registered() (names string) {
	for _, l := range h.links {
		if h.keys[l.nexus] == ours {
			names += l.name
		}
	}
	return names
}

func (h *host) canWrite() bool {
	return slices.ContainsFunc(h.links, func(l *link) bool { return l.inUse && h.keys[l.nexus] == ours })
}

var errKilled = errors.New("killed")

// untilKilled runs f, which ends at once if it panics with errKilled.
func untilKilled(f func()) {
	defer func() {
		if cause := recover(); cause != nil && cause != any(errKilled) {
			panic(cause)
		}
	}()
	f()
}
