package kernel

import (
	"fmt"

	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
)

// CheckPossibleIDs is like [Backend.CheckIDs], but also fails if a session whose port IDs are not known may have
// these. Sysfs hides the initiator extension, so it takes such a session to have ib_srp's default of 0.
func (b *Backend) CheckPossibleIDs(initiator, target login.PortID) error {
	if err := b.CheckIDs(initiator, target); err != nil {
		return err
	}
	sessions, err := b.driver.Sessions()
	if err != nil { // the records cannot be read, so no session's IDs are known
		sessions = b.driver.SessionsInSysfs()
	}
	for _, s := range sessions {
		if s.Initiator == "" && hasByDefault(s, initiator, target) {
			err := fmt.Errorf("the kernel's %s may be logged in there as initiator %v, "+
				"and a second login would disconnect it",
				s.Name, initiator)
			return errcode.Wrap(errcode.InUse, err, "Log it out, or log in as another initiator with --initiator-ext HEX.")
		}
	}
	return nil
}

// hasByDefault reports whether s has these port IDs if its extension is 0, in the order of either io_class.
func hasByDefault(s ibsrp.Session, initiator, target login.PortID) bool {
	id := login.Identity{GUID: s.SGID.GUID()}
	for _, class := range []ioc.Class{ioc.ClassSRP, ioc.ClassOldSRP} {
		ownInitiator, ownTarget, err := id.PortIDs(login.Target{IOCGUID: s.IOCGUID, IDExt: s.IDExt, Class: class})
		if err == nil && ownInitiator == initiator && ownTarget == target {
			return true
		}
	}
	return false
}
