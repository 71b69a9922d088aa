package attach

import (
	"fmt"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/login"
)

// checkKernelSessions keeps a session of our own from evicting one that we have handed to the kernel.
func (h *Host) checkKernelSessions(initiator, target login.PortID) error {
	sessions, _ := h.driver.Sessions() // what cannot be read must not keep the userspace path from working
	for _, s := range sessions {
		if s.Initiator == initiator.String() && s.Target == target.String() {
			return errcode.Wrap(errcode.InUse, fmt.Errorf("the kernel's %s is logged in there as initiator %v, and a second login would evict it", s.Name, initiator),
				"Log it out, or log in as another initiator with --initiator-ext HEX.")
		}
	}
	return nil
}
