package kernel

import (
	"context"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
)

// A login evicts any session that has the same port IDs. This file keeps each backend from doing that to the other.

const useOtherID = "Log it out, or log in as another initiator with --initiator-ext HEX."

// CheckIDs fails if a userspace login on p would evict a session that srpinit has handed to the kernel.
// On an adapter, it also fails if the login may evict a session whose port IDs are not known.
func CheckIDs(driver ibsrp.Driver, p backend.Path) error { return checkIDs(driver, p, p.Adapter != "") }

// CheckPossibleIDs is like [CheckIDs], but spares the sessions whose port IDs are not known on any path.
func CheckPossibleIDs(driver ibsrp.Driver, p backend.Path) error { return checkIDs(driver, p, true) }

func checkIDs(driver ibsrp.Driver, p backend.Path, spareUnknown bool) error {
	initiator, target, err := p.PortIDs()
	if err != nil {
		return err
	}
	sessions, err := driver.Sessions()
	if err != nil { // the records cannot be read, so no session's IDs are known
		sessions = driver.SessionsInSysfs()
	}
	for _, s := range sessions {
		if s.Initiator == initiator.String() && s.Target == target.String() {
			err := fmt.Errorf("the kernel's %s is logged in there as initiator %v, and a second login would disconnect it",
				s.Name, initiator)
			return errcode.Wrap(errcode.InUse, err, useOtherID)
		}
	}
	for _, s := range sessions {
		if spareUnknown && s.Initiator == "" && mayHaveIDs(s, p) {
			err := fmt.Errorf("the kernel's %s may be logged in there as initiator %v, "+
				"and a second login would disconnect it", s.Name, initiator)
			return errcode.Wrap(errcode.InUse, err, useOtherID)
		}
	}
	return nil
}

// mayHaveIDs reports whether s may have p's port IDs at p's target port, in the order of either io_class.
// Sysfs hides the initiator extension. So it tries 0, and on an adapter each that a program derives.
func mayHaveIDs(s ibsrp.Session, p backend.Path) bool {
	if p.OnFabric() && s.DGID != (mad.GID{}) && s.DGID.GUID() != mad.GID(p.Peer.As16()).GUID() {
		return false
	}
	id := login.Identity{GUID: s.SGID.GUID()}
	guesses := []login.Identity{id}
	if p.Adapter == s.Port.String() {
		id.NodeGUID = p.GUID // for the vendors that take it
		guesses = []login.Identity{id}
		for _, source := range []login.ExtSource{login.ExtTargetGUID, login.ExtReversed} {
			guesses = append(guesses, login.Identity{GUID: id.GUID, ExtSource: source})
		}
		if p.Transport == string(localport.IWARP) { // the GID begins with the MAC address
			guesses = append(guesses, login.Identity{Ext: ioc.Extension(ib.MACGUID([6]byte(s.SGID[:])))})
		}
	}
	initiator, target, _ := p.PortIDs() // the caller has checked the class
	for _, class := range []ioc.Class{ioc.ClassSRP, ioc.ClassOldSRP} {
		theirs := login.Target{IOCGUID: s.IOCGUID, IDExt: s.IDExt, Class: class, PortGUID: s.DGID.GUID()}
		if slices.ContainsFunc(guesses, func(guess login.Identity) bool {
			ownInitiator, ownTarget, err := guess.PortIDs(theirs)
			return err == nil && ownInitiator == initiator && ownTarget == target
		}) {
			return true
		}
	}
	return false
}

// withoutClaimed refuses all new paths to a service, if a userspace session has the IDs of one of them.
// The others would give its disks a second device.
func (b *Backend) withoutClaimed(ctx context.Context, rounds [][]*Path) (left [][]*Path, failures []error) {
	serviceOf := func(p *Path) slot { return slot{ioc: p.Requests[0].Target.IOCGUID, idExt: p.Requests[0].Target.IDExt} }
	claimed := make(map[slot]error)
	for _, p := range slices.Concat(rounds...) {
		if claimed[serviceOf(p)] != nil {
			continue
		}
		if err := b.checkUnclaimed(ctx, p.Requests[0]); err != nil && errcode.Of(err) == errcode.InUse {
			claimed[serviceOf(p)] = err
		}
	}
	if len(claimed) == 0 {
		return rounds, nil
	}
	sessions, _ := b.driver.Sessions() // the logins report that
	for _, paths := range rounds {
		left = append(left, slices.DeleteFunc(paths, func(p *Path) bool {
			r, err := p.Requests[0], claimed[serviceOf(p)]
			if err == nil || slices.ContainsFunc(sessions, func(s ibsrp.Session) bool { return s.IsRival(r) && s.Serves(r) }) {
				return false
			}
			failures = append(failures, fmt.Errorf("log in to %v: %w", p, err))
			return true
		}))
	}
	return left, failures
}

// checkUnclaimed fails if a userspace session has r's port IDs. One on an adapter keeps them while its daemon is dead.
func (b *Backend) checkUnclaimed(ctx context.Context, r ibsrp.Request) error {
	initiator, target, err := r.Identity.PortIDs(r.Target)
	if err != nil {
		return err
	}
	var recorded []backend.Attachment
	if b.Recorded != nil {
		recorded = b.Recorded()
	}
	for _, a := range recorded {
		if slices.ContainsFunc(a.Paths, func(p backend.Path) bool {
			ownInitiator, ownTarget, _ := p.PortIDs() // they have logged in
			return p.Adapter != "" && ownInitiator == initiator && ownTarget == target
		}) {
			err := fmt.Errorf("the userspace session %s has the initiator ID %v there, and a second login would disconnect it",
				a.Name, initiator)
			return errcode.Wrap(errcode.InUse, err, useOtherID)
		}
	}
	return localport.CheckClaim(ctx, initiator, target)
}
