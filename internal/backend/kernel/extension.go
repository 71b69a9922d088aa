package kernel

import (
	"errors"
	"slices"

	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/login"
)

// The kernel refuses a second path with the same IDs from one local port, whatever its destination. So where no
// extension is stated, the first target port that accepts a login gets 0, and each further one its own GUID.
// The ports are tried from the lowest GID, and a path that is attached or drained keeps its ID.

// asFurther returns r as a further target port has it.
func asFurther(r ibsrp.Request) ibsrp.Request {
	r.Identity.ExtSource = login.ExtTargetGUID
	return r
}

// needsOwnExt reports whether r is, or has to be, a further port beside its rivals.
func needsOwnExt(r ibsrp.Request, rivals []ibsrp.Session) bool {
	own := asFurther(r).Identity.Extension(r.Target)
	return slices.ContainsFunc(rivals, func(s ibsrp.Session) bool {
		if !s.Ours() {
			return false
		}
		return s.Ext() == 0 && s.DGID != r.Target.Addr.GID || s.Ext() == own && s.Serves(r)
	})
}

// othersPath returns another program's session on r's path, if it may be one of those with extensions of their own.
// Sysfs hides the extension, and a login with the wrong one would attach the path twice.
// drained counts the rivals that a drain has ended.
func othersPath(r ibsrp.Request, rivals []ibsrp.Session, drained int) (ibsrp.Session, bool) {
	i := slices.IndexFunc(rivals, func(s ibsrp.Session) bool { return s.Serves(r) })
	if i < 0 || len(rivals)+drained == 1 ||
		slices.ContainsFunc(rivals, func(s ibsrp.Session) bool { return s.Ours() && s.Serves(r) }) {
		return ibsrp.Session{}, false
	}
	return rivals[i], true
}

// takenByAnotherPort reports whether err says that a path to another target port has r's IDs.
func takenByAnotherPort(r ibsrp.Request, err error) bool {
	conflict, ok := errors.AsType[*ibsrp.ConflictError](err)
	return ok && conflict.Session.DGID != r.Target.Addr.GID
}

// predictExts gives each path the extension that a login would, if every target port accepts it.
func (b *Backend) predictExts(rounds [][]*Path) {
	zeroTaken := make(map[slot]bool)
	for _, p := range slices.Concat(rounds...) {
		if !p.ChoosesExt {
			continue
		}
		first := p.Requests[0]
		rivals, _ := b.driver.Rivals(first) // without them, it is as for a first login
		if !zeroTaken[slotOf(first)] && !needsOwnExt(first, rivals) || hasZero(first, rivals) {
			zeroTaken[slotOf(first)] = true
			continue
		}
		for i, r := range p.Requests {
			p.Requests[i] = asFurther(r)
		}
	}
}

func hasZero(r ibsrp.Request, rivals []ibsrp.Session) bool {
	return slices.ContainsFunc(rivals, func(s ibsrp.Session) bool { return s.Ours() && s.Ext() == 0 && s.Serves(r) })
}

// OtherID returns whichever of a path's two possible port IDs r does not have. Topspin and Cisco take only one.
func OtherID(r ibsrp.Request) (id login.PortID, differs bool) {
	other := asFurther(r)
	if r.Identity.ExtSource == login.ExtTargetGUID {
		other.Identity.ExtSource = login.ExtFixed
	}
	own, _, _ := r.Identity.PortIDs(r.Target) // the caller reports a bad class
	id, _, _ = other.Identity.PortIDs(r.Target)
	return id, id != own
}

// drainedRivals returns the drained paths that the kernel could tell from r only by their initiator IDs.
func drainedRivals(r ibsrp.Request, drains resolve.DrainTable) []resolve.DrainedPath {
	return slices.DeleteFunc(drains.Paths(), func(d resolve.DrainedPath) bool {
		return d.LocalPort != r.Port.String() || d.IOCGUID != r.Target.IOCGUID || d.IDExt != r.Target.IDExt
	})
}

// besideDrained returns r as a further port if it was one before a drain, or if a drained path keeps the extension 0.
func besideDrained(r ibsrp.Request, drained []resolve.DrainedPath) ibsrp.Request {
	own := asFurther(r).Identity.Extension(r.Target)
	if slices.ContainsFunc(drained, func(d resolve.DrainedPath) bool {
		samePort := d.TargetPort == r.Address()
		return d.Ours && (samePort && d.Ext == own || !samePort && d.Ext == 0)
	}) {
		return asFurther(r)
	}
	return r
}
