package resolve

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/wire/ib"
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
	// Rules and Suppressed leave services out. With Fabric, an IOC GUID stands for every controller but Except, and each
	// needs a rule.
	Rules      config.Rules
	Suppressed Suppressed
	Fabric     bool
	Except     []mad.GUID
	// Drains leaves out the paths on drained ports. The backend sets it, and obeys it unless IgnoreDrains.
	Drains       Drains
	IgnoreDrains bool
	// Known, if set, is what a watch has found on the fabric, and is used instead of a scan.
	// KnownAt is when, if it has only just found it.
	Known   []ioc.Target
	KnownAt time.Time
	// Ports, if set, names the only local ports to use on InfiniBand.
	Ports []string
	// ByVerbs says of the IP addresses that have a userspace session whether that uses an adapter.
	ByVerbs map[netip.Addr]bool
	// PreferUDP keeps even a silent address on srpinit's own RoCE, wherever that works.
	PreferUDP bool
}

// WantedLUNs returns the LUNs to attach of t. None means all.
func (o Options) WantedLUNs(t config.Target) []uint64 {
	if len(o.LUNs) > 0 {
		return o.LUNs
	}
	return t.LUNs
}

// statedEntry returns the service entry that an add_target line or a root path spells out.
func (o Options) statedEntry(t config.Target) (login.Target, error) {
	if o.IDExt != nil && *o.IDExt != t.IDExt {
		return login.Target{}, errcode.Wrap(errcode.BadInput,
			fmt.Errorf("id_ext %v is asked for, but the target says %v", *o.IDExt, t.IDExt), "Leave one out.")
	}
	return login.Target{
		Addr: mad.Addr{GID: t.DGID, PKey: cmp.Or(o.PKey, t.PKey)}, Service: t.ServiceID,
		IOCGUID: t.IOCGUID, IDExt: t.IDExt, Class: cmp.Or(o.Class, t.Class),
	}, nil
}

// entriesOf returns the wanted service entries of a host. There may be both entries and an error.
func (o Options) entriesOf(u Unit, t config.Target) (entries []login.Target, err error) {
	if o.PKey != 0 && errors.Is(u.Err, mad.ErrTimeout) {
		u.Err = errcode.Wrap(errcode.TimedOut, u.Err,
			"Check that the target is in the partition of --pkey. "+errcode.CheckPeer)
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

// MergeLUNs joins what two targets want of one service, as two root paths may. None means all.
func MergeLUNs(a, b []uint64) []uint64 {
	if len(a) == 0 || len(b) == 0 {
		return nil
	}
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

// admit returns t with the options of the rule that allows a service entry.
func (o Options) admit(e login.Target, t config.Target) (config.Target, error) {
	service := config.Target{IDExt: e.IDExt, IOCGUID: e.IOCGUID, ServiceID: e.Service, DGID: e.Addr.GID, PKey: e.Addr.PKey}
	if service.PKey == 0 {
		service.PKey = ib.DefaultPKey
	}
	rule, ok := o.Rules.Admit(service, !o.Fabric)
	switch {
	case ok:
		return rule.Apply(t), nil
	case rule.Origin == "":
		return t, errcode.Skipped(errcode.Denied, fmt.Errorf("%v: no rule allows it", e))
	default:
		return t, errcode.Skipped(errcode.Denied, fmt.Errorf("%v: the rule at %s denies it", e, rule.Origin))
	}
}

// Admits fails unless the rules let a login to a discovered service through.
func (o Options) Admits(t ioc.Target) error {
	_, err := o.admit(login.NewTarget(t.Addr, t.Controller, t.Service), config.Target{})
	return err
}

func (o Options) allowsPort(a localport.Adapter) bool {
	return len(o.Ports) == 0 || slices.Contains(o.Ports, a.String())
}
