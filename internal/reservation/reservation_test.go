package reservation_test

import (
	"fmt"
	"testing"
	"testing/synctest"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/reservation"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

type request = reservation.Request

func (h *host) wantFailure(r request, code errcode.Code, part string) {
	h.t.Helper()
	err := h.try(r)
	check.ErrorHas(h.t, err, part)
	check.Equal(h.t, errcode.Of(err), code)
}

func TestRegisterReachesEveryPath(t *testing.T) {
	h := newHost(t, "1", "2", "2", "3")
	h.keys["2"] = third // from before a reboot
	h.cut("d")
	h.wantFailure(request{Action: reservation.Register}, errcode.BadInput, "no key")
	for range 2 {
		status := h.register()
		check.Equal(t, h.registered(), "abc")
		check.DeepEqual(t, status.Keys, []scsi.ReservationKey{ours, ours, theirs})
		check.Equal(t, fmt.Sprint(status.Paths[2:]), "[{srp0 c true registered} {srp0 d false unregistered}]")
	}
	h.wantFailure(request{Action: reservation.Register, Key: third, Force: true}, errcode.BadInput, "the key 0xa")
	h.cut("abc")
	h.wantFailure(request{Action: reservation.Register}, errcode.TimedOut, "no path")
}

func TestRegisterOutlastsOtherHostsAndUnitAttentions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHost(t, "1", "2")
		commands := 0
		h.intercept = func(run func() reservation.Reply) (reservation.Reply, error) {
			commands++
			if commands < 20 {
				h.join()
			}
			if commands%3 == 0 {
				return reservation.Reply{Status: scsi.CheckCondition, Sense: scsi.Sense{Key: scsi.UnitAttention}}, nil
			}
			return run(), nil
		}
		h.register()
		check.Equal(t, h.registered(), "ab")
	})
}

func TestPersistenceStaysOn(t *testing.T) {
	h := newHost(t, "1", "2")
	h.cut("b")
	h.must(request{Action: reservation.Register, Key: ours, Persist: true})
	check.NoError(t, h.logIn('b'))
	h.must(request{Action: reservation.Unregister})
	check.That(t, h.persists, "another host's registration would be lost with the power")
}

func TestUnregisterReachesPathsThatAreDown(t *testing.T) {
	h := newHost(t, "1", "2", "3")
	h.register()
	h.must(request{Action: reservation.Reserve})
	h.cut("a")
	status := h.must(request{Action: reservation.Unregister})
	check.That(t, status.Key == 0 && status.Type == 0 && !status.Fenced, "got %+v", status)
	check.NoError(t, h.logIn('a'))
	check.DeepEqual(t, h.keys, map[string]scsi.ReservationKey{"other": theirs})
	h.must(request{Action: reservation.Register, Key: third})
}

func TestReleaseFindsTheHolder(t *testing.T) {
	for _, down := range []string{"", "b"} {
		h := newHost(t, "1", "2", "3")
		h.register()
		h.cut("a")
		h.must(request{Action: reservation.Reserve})
		check.NoError(t, h.logIn('a'))
		check.Equal(t, h.must(request{Action: reservation.Reserve}).Holder, ours)
		h.cut(down)
		check.Equal(t, h.must(request{Action: reservation.Release}).Type, 0)
		check.NoError(t, h.logIn('b'))
		check.Equal(t, h.registered(), "abc")
	}
}

func TestPreemptAndClear(t *testing.T) {
	h := newHost(t, "1", "2")
	h.kind, h.holder = scsi.ExclusiveAccessRegistrantsOnly, "other"
	h.wantFailure(request{Action: reservation.Preempt, Key: ours, Victim: theirs}, errcode.Refused, "0xa is not")
	h.register()
	h.wantFailure(request{Action: reservation.Reserve}, errcode.Refused, "0xb holds")
	h.wantFailure(request{Action: reservation.Release}, errcode.Refused, "0xb holds")
	h.wantFailure(request{Action: reservation.Preempt, Victim: third}, errcode.NotFound, "0xc is not")
	h.wantFailure(request{Action: reservation.Preempt, Victim: ours}, errcode.BadInput, "own")
	h.wantFailure(request{Action: reservation.Preempt, Victim: theirs, Type: 1}, errcode.BadInput, "admits one path")
	status := h.must(request{Action: reservation.Preempt, Victim: theirs})
	check.That(t, status.Holder == ours && status.Type == 6 && len(status.Keys) == 2, "got %+v", status)

	h.store = reservation.StoreIn(t.TempDir()) // a reboot
	check.Equal(t, h.must(request{Action: reservation.Show}).Paths[0].Registration, reservation.Unknown)
	status = h.must(request{Action: reservation.Clear, Key: ours})
	check.That(t, status.Type == 0 && len(status.Keys) == 0, "got %+v", status)
}

func TestManyKeysAreAllRead(t *testing.T) {
	h := newHost(t, "1")
	for i := range 500 {
		h.keys[fmt.Sprint("host", i)] = third
	}
	check.Equal(t, len(h.register().Keys), 502)
}

func TestKeysAndTypesAsPeopleWriteThem(t *testing.T) {
	for text, want := range map[string]scsi.ReservationKey{
		"0x1A": 0x1a, "10\n": 0x10, "0XFFFFFFFFFFFFFFFF": 1<<64 - 1, "0": 0, "": 0, "-1": 0, "1ffffffffffffffff": 0,
		"5054:00ff:fe00:0003": 0x505400fffe000003, "0x00000000000000a1": 0xa1, "a1,b2": 0,
	} {
		got, err := reservation.ParseKey(text)
		check.That(t, (err == nil) == (want != 0) && got == want, "%q: got %#x, %v", text, got, err)
	}
	for text, want := range map[string]scsi.ReservationType{
		"5": 5, "Write Exclusive, all registrants": 7, "exclusive_access": 3, "2": 0, "write": 0,
		"WERO": 5, "ea-ar": 8, "WriteExclusive": 1, "0x6": 6, "05": 5, "-5": 0, "261": 0, "": 0,
	} {
		got, err := reservation.ParseType(text)
		check.That(t, (err == nil) == (want != 0) && got == want, "%q: got %d, %v", text, got, err)
	}
}
