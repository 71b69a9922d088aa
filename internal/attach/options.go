package attach

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
)

// Options narrows or overrides what the targets say. A zero field does neither.
type Options struct {
	LUNs  []uint64
	IDExt *ioc.Extension
	Class ioc.Class
	PKey  mad.PKey
	// Single refuses, before any login, targets that lead to more than one service entry.
	Single bool
	// RequireAll makes a failure of what may have hidden a path, where otherwise it is a warning.
	RequireAll bool
	// Rules and Holds leave services out. With Fabric, an IOC GUID stands for every controller but Except, and each needs a rule.
	Rules  config.Rules `json:",omitempty"`
	Holds  Holds        `json:",omitempty"`
	Fabric bool         `json:",omitempty"`
	Except []mad.GUID   `json:",omitempty"`
	// Known, if set, is what a watch has found on the fabric, and is used instead of a scan.
	// KnownAt is when, if it has only just found it.
	Known   []ioc.Target `json:"-"`
	KnownAt time.Time    `json:"-"`
}

// identity lets a TARGET win over the tunables. For all else, the options win over the TARGET.
func (h *Host) identity(t config.Target) login.Identity {
	id := h.cfg.Identity
	if id.GUID = cmp.Or(t.InitiatorGUID, id.GUID); t.InitiatorExt != nil {
		id.ExtSource, id.Ext = login.ExtFixed, *t.InitiatorExt
	}
	return id
}

func (o Options) luns(t config.Target) []uint64 {
	if len(o.LUNs) > 0 {
		return o.LUNs
	}
	return t.LUNs
}

// statedEntry returns the service entry that an add_target line or a root path spells out.
func (o Options) statedEntry(t config.Target) (login.Target, error) {
	if o.IDExt != nil && *o.IDExt != t.IDExt {
		return login.Target{}, errcode.Wrap(errcode.BadInput, fmt.Errorf("id_ext %v is asked for, but the target says %v", *o.IDExt, t.IDExt), "Leave one out.")
	}
	return login.Target{
		Addr: mad.Addr{GID: t.DGID, PKey: cmp.Or(o.PKey, t.PKey)}, Service: t.ServiceID,
		IOCGUID: t.IOCGUID, IDExt: t.IDExt, Class: cmp.Or(o.Class, t.Class),
	}, nil
}

// entriesOf returns the wanted service entries of a host. There may be both entries and an error.
func (o Options) entriesOf(u Unit, t config.Target) (entries []login.Target, err error) {
	if o.PKey != 0 && errors.Is(u.Err, mad.ErrTimeout) {
		u.Err = errcode.Wrap(errcode.TimedOut, u.Err, "Check that the target is in the partition of --pkey. "+errcode.CheckPeer)
	}
	for _, c := range u.Controllers {
		for _, s := range c.Services {
			entries = append(entries, login.NewTarget(mad.Addr{GID: u.GID(), PKey: o.PKey}, c, s))
		}
	}
	entries, err = o.choose(t.Host, entries)
	return entries, cmp.Or(u.Err, err)
}

// choose applies the options to discovered entries. It fails if that leaves none.
func (o Options) choose(owner string, entries []login.Target) (chosen []login.Target, err error) {
	var others []string
	for _, e := range entries {
		if o.IDExt != nil && *o.IDExt != e.IDExt {
			others = append(others, e.IDExt.String())
			continue
		}
		e.Class = cmp.Or(o.Class, e.Class)
		chosen = append(chosen, e)
	}
	if len(chosen) == 0 && len(others) > 0 {
		return nil, errcode.Wrap(errcode.NotFound, fmt.Errorf("%s has no service with id_ext %v", owner, *o.IDExt),
			fmt.Sprintf("It has: %.512s.", strings.Join(others, ", ")))
	}
	return chosen, nil
}

// mergeLUNs joins what two targets want of one service, as two root paths may. None means all.
func mergeLUNs(a, b []uint64) []uint64 {
	if len(a) == 0 || len(b) == 0 {
		return nil
	}
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

// CheckLUNs fails unless there is a disk, and one at each wanted LUN.
func CheckLUNs[D any](wanted []uint64, disks []D, number func(D) uint64, initiator string) error {
	absent := slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(wanted))), func(n uint64) bool {
		return slices.ContainsFunc(disks, func(d D) bool { return number(d) == n })
	})
	what := "no disk"
	if len(absent) > 0 {
		what += " at LUN " + strings.Trim(fmt.Sprint(absent), "[]")
	} else if len(disks) > 0 {
		return nil
	}
	return errcode.Wrap(errcode.NotFound, fmt.Errorf("the login worked, but the target shows %s", what),
		fmt.Sprintf("Check which LUNs the target maps to initiator %s.", initiator))
}
