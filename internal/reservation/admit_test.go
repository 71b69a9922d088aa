package reservation_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"

	"github.com/srpinit/srpinit/internal/reservation"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// withLatePath has registered while b was down.
func withLatePath(t *testing.T) *host {
	h := newHost(t, "1", "2")
	h.cut("b")
	h.register()
	return h
}

func TestAPathThatReturnsIsRegistered(t *testing.T) {
	for name, meanwhile := range map[string]func(*host){
		"beside a registered one":            func(*host) {},
		"beside one, after a change":         (*host).join,
		"alone, with the generation as then": func(h *host) { h.cut("a") },
	} {
		t.Run(name, func(t *testing.T) {
			h := withLatePath(t)
			meanwhile(h)
			check.NoError(t, h.logIn('b'))
			check.Equal(t, h.registered(), "ab")
		})
	}
}

func TestAChangedGenerationNeedsARegisteredPath(t *testing.T) {
	h := withLatePath(t)
	h.cut("a")
	h.join()
	check.ErrorHas(t, h.logIn('b'), "registrations have changed")
	check.Equal(t, h.registered(), "a")
	check.NoError(t, h.logIn('a'))
	check.NoError(t, h.logIn('b'))
	check.Equal(t, h.registered(), "ab")
}

func TestALoginChangesNothingThatItNeedNot(t *testing.T) {
	h := newHost(t, "1", "2")
	h.intercept = func(func() reservation.Reply) (reservation.Reply, error) { panic("a command was sent") }
	check.NoError(t, h.logIn('a'))
	h.intercept = nil
	h.register()
	h.join()
	before := h.generation
	h.cut("ab")
	check.NoError(t, h.logIn('b'))
	h.must(reservation.Request{Action: reservation.Show})
	check.Equal(t, h.generation, before)
}

func TestARegistrationThatTheTargetHasDroppedIsRenewed(t *testing.T) {
	h := newHost(t, "1", "2")
	h.register()
	h.cut("b")
	delete(h.keys, "2")
	check.NoError(t, h.logIn('b'))
	check.Equal(t, h.registered(), "ab")
}

func TestAFencedHostStaysFenced(t *testing.T) {
	h := withLatePath(t)
	h.cut("a")
	h.fence()
	check.NoError(t, h.logIn('b')) // so that its writes fail, rather than wait
	h.keys["third"] = ours         // which is a mistake of that host's, and shows nothing about ours
	h.generation--
	check.NoError(t, h.logIn('a'))
	for _, action := range []reservation.Action{
		reservation.Register, reservation.Reserve, reservation.Release, reservation.Preempt, reservation.Clear,
	} {
		check.ErrorIs(t, h.try(reservation.Request{Action: action, Key: ours, Victim: theirs}), reservation.ErrFenced)
	}
	check.Equal(t, h.registered(), "")
	check.That(t, h.must(reservation.Request{Action: reservation.Show}).Fenced, "show does not say so")
	check.That(t, !h.must(reservation.Request{Action: reservation.Register, Force: true}).Fenced, "still fenced")
	check.Equal(t, h.registered(), "ab")
}

func TestUnregisterUndoesNoFencing(t *testing.T) {
	h := newHost(t, "1", "2")
	h.register()
	h.fence()
	h.must(reservation.Request{Action: reservation.Unregister})
	for _, key := range []scsi.ReservationKey{ours, third} {
		check.ErrorIs(t, h.try(reservation.Request{Action: reservation.Register, Key: key}), reservation.ErrFenced)
	}
	check.Equal(t, h.must(reservation.Request{Action: reservation.Register, Key: third, Force: true}).Key, third)
}

// Linux's target removes a key, and only then raises the generation.
func TestAPreemptionThatIsNotYetCountedIsSeen(t *testing.T) { synctest.Test(t, uncountedPreemption) }

func uncountedPreemption(t *testing.T) {
	for at := range 20 {
		h := withLatePath(t)
		commands := 0
		h.intercept = func(run func() reservation.Reply) (reservation.Reply, error) {
			if commands++; commands == at+1 {
				h.fence()
				h.generation--
			}
			return run(), nil
		}
		_ = h.logIn('b')
		check.That(t, commands <= at || h.registered() == "", "command %d: %s is registered", at, h.registered())
	}
}

// Linux's target removes a key's registrations one by one, and raises the generation last.
func TestAMissingRegistrationCountsAsAChangedGeneration(t *testing.T) {
	h := newHost(t, "1", "2")
	h.register()
	h.cut("ab")
	delete(h.keys, "2")
	check.ErrorHas(t, h.logIn('b'), "registrations have changed")
	check.Equal(t, h.registered(), "a")
}

func TestNoPathIsRegisteredBesideOneThatMayShareIt(t *testing.T) {
	h := newHost(t, "1", "2", "2")
	h.register()
	h.cut("c")
	delete(h.keys, "2")
	check.ErrorHas(t, h.logIn('c'), "in use without a registration")
	check.Equal(t, h.registered(), "a")
}

func TestOnSCSTASecondAddressOfAPortIsNeverRegistered(t *testing.T) {
	for at := range 20 {
		h := newHost(t, "1", "1", "2")
		h.scst = true
		h.register()
		check.Equal(t, h.registered(), "abc")
		h.cut("b")
		commands := 0
		h.intercept = func(run func() reservation.Reply) (reservation.Reply, error) {
			commands++
			if commands == at {
				h.fence()
			}
			reply := run()
			check.That(t, at == 0 || commands < at || h.registered() == "", "fenced at %d, and registered again", at)
			return reply, nil
		}
		err := h.logIn('b')
		if at == 0 {
			check.ErrorHas(t, err, "older connection")
			h.cut("a")
			check.NoError(t, h.logIn('b'))
		}
	}
}

func TestOnSCSTARegistrationIsTakenBackFromTheChannelOfADeadProcess(t *testing.T) {
	for at := 1; at < 20; at++ {
		h := withLatePath(t)
		h.scst, h.link('b').behindOlder = true, true
		commands := 0
		h.intercept = func(run func() reservation.Reply) (reservation.Reply, error) {
			commands++
			if commands == at {
				h.fence()
			}
			return run(), nil
		}
		_ = h.logIn('b') // it fails if the fencing has come just before its registration
		check.NoError(t, h.logIn('b'))
		check.That(t, commands < at || h.registered() == "", "fenced at %d, and registered again", at)
	}
}

func TestOnSCSTASecondAddressTakesOverFromOneThatIsCut(t *testing.T) {
	h := newHost(t, "1", "1")
	h.scst = true
	h.register()
	h.cut("ab")
	h.link('b').behindOlder = true // the target has not noticed the cut
	check.ErrorHas(t, h.logIn('b'), "older connection")
	check.NoError(t, h.logIn('b'))
}

func TestOnSCSTADeadProcessDoesNotKeepAPathFromItsProof(t *testing.T) {
	h := withLatePath(t)
	h.scst, h.link('a').behindOlder = true, true
	h.join()
	check.ErrorHas(t, h.logIn('b'), "registrations have changed")
	check.NoError(t, h.logIn('b'))
	check.Equal(t, h.registered(), "ab")
}

func TestNothingIsRegisteredThatCannotBeStored(t *testing.T) {
	h := withLatePath(t)
	files, err := filepath.Glob(string(h.store) + "/*.json")
	check.NoError(t, err)
	h.intercept = func(run func() reservation.Reply) (reservation.Reply, error) {
		_ = os.Remove(files[0])
		_ = os.Mkdir(files[0], 0o700)
		return run(), nil
	}
	check.ErrorHas(t, h.logIn('b'), "store the disk's registration")
	check.ErrorHas(t, h.logIn('b'), "read the disk's registration")
	check.Equal(t, h.registered(), "a")
}

func TestACloneHasItsOwnRegistration(t *testing.T) {
	h := withLatePath(t)
	clone := newHost(t, "1")
	p := clone.path(clone.link('a'))
	p.Unit = "another"
	d := reservation.Disk{WWID: h.disk().WWID, Paths: func() []reservation.Path { return []reservation.Path{p} }}
	check.NoError(t, h.store.Admit(t.Context(), d, p.ID()))
	_, err := h.store.Run(t.Context(), d, reservation.Request{Action: reservation.Register, Key: third})
	check.NoError(t, err)
	check.NoError(t, h.logIn('b'))
	check.Equal(t, h.registered(), "ab")
}

// mishap is what befalls one command.
type mishap struct {
	// killed ends the process. Otherwise the path only fails to bring the answer.
	killed bool
	// runs says when the target runs it: "now", "never", or "late", after the host has logged in again.
	runs string
}

// race is one schedule: the numbers of the commands that the fencing precedes, and that the mishap befalls.
type race struct {
	fenceAt, mishapAt int
	mishap
	// down is the paths that are down while b returns, and order is that of the logins afterwards.
	down, order string
	// changed says that a third host has registered before b returns.
	changed bool
}

// run reports whether the fencing and the mishap have come during b's first login.
func (r race) run(t *testing.T) (fencedEarly, befallen bool) {
	h := newHost(t, "1", "2", "2")
	h.cut("bc")
	h.register()
	h.cut(r.down)
	if r.changed {
		h.join()
	}
	commands, fenced, late := 0, false, func() reservation.Reply { return reservation.Reply{} }
	verify := func() { check.That(t, !fenced || !h.canWrite(), "%+v: a fenced host can write", r) }
	h.intercept = func(run func() reservation.Reply) (reservation.Reply, error) {
		defer verify()
		commands++
		if commands == r.fenceAt {
			h.fence()
			fenced = true
		}
		if commands != r.mishapAt {
			return run(), nil
		}
		switch r.runs {
		case "now":
			run()
		case "late":
			late = run
		}
		if r.killed {
			panic(errKilled)
		}
		return reservation.Reply{}, errors.New("no answer")
	}
	untilKilled(func() { _ = h.logIn('b') })
	verify()
	fencedEarly, befallen = fenced, commands >= r.mishapAt
	r.mishapAt = 0
	for round := range 3 {
		h.cut("abc")
		for _, name := range r.order {
			_ = h.logIn(name)
			verify()
		}
		if round == 0 && !fenced {
			h.fence()
			fenced = true
		}
		if round == 1 {
			late()
			verify()
		}
	}
	check.That(t, h.registered() == "", "%+v: %s stays registered", r, h.registered())
	return fencedEarly, befallen
}

// TestNoRaceUndoesAFencing puts a preemption before each command of a returning path, and a mishap at each.
func TestNoRaceUndoesAFencing(t *testing.T) {
	for _, m := range []mishap{
		{true, "now"}, {true, "never"}, {true, "late"}, {false, "now"}, {false, "never"}, {false, "late"},
	} {
		for _, r := range []race{
			{order: "abc"}, {order: "cba", changed: true}, {down: "a", order: "cba"}, {down: "a", order: "ca"},
		} {
			r.mishap = m
			t.Run(fmt.Sprint(m, r.down, r.order, r.changed), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					for befallen := true; befallen; {
						r.mishapAt++
						befallen = r.withEachFencing(t)
					}
					check.That(t, r.mishapAt > 5, "a registration took only %d commands", r.mishapAt)
				})
			})
		}
	}
}

// withEachFencing reports whether the mishap has come in any of the schedules.
func (r race) withEachFencing(t *testing.T) (befallen bool) {
	const duringNextLogins = 4
	for after := 0; after < duringNextLogins; {
		r.fenceAt++
		early, came := r.run(t)
		befallen = befallen || came
		if !early {
			after++
		}
	}
	return befallen
}

func TestASuccessorFinishesARegistration(t *testing.T) {
	h := withLatePath(t)
	h.cut("a")
	h.intercept = func(run func() reservation.Reply) (reservation.Reply, error) {
		reply := run()
		if h.registered() == "ab" {
			panic(errKilled)
		}
		return reply, nil
	}
	untilKilled(func() { _ = h.logIn('b') })
	h.intercept = nil
	check.Equal(t, h.must(reservation.Request{Action: reservation.Show}).Paths[1].Registration, reservation.InDoubt)
	check.NoError(t, h.logIn('b'))
	check.Equal(t, h.registered(), "ab")
}

func TestAnOperatorEndsADoubtThroughARegisteredPath(t *testing.T) {
	h := withLatePath(t)
	h.intercept = func(run func() reservation.Reply) (reservation.Reply, error) {
		generation, reply := h.generation, run()
		if h.registered() != "ab" {
			return reply, nil
		}
		h.generation, h.keys = generation, map[string]scsi.ReservationKey{"1": ours}
		return reservation.Reply{}, errors.New("no answer")
	}
	check.ErrorHas(t, h.logIn('b'), "cut short")
	h.intercept = nil
	check.ErrorHas(t, h.logIn('b'), "cut short")
	h.cut("a")
	check.ErrorHas(t, h.try(reservation.Request{Action: reservation.Register}), "cut short")
	check.NoError(t, h.logIn('a'))
	h.register()
	check.Equal(t, h.registered(), "ab")
}
