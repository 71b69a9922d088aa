package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"

	"github.com/srpinit/srpinit/login"
)

// claim keeps a second process from evicting our session by logging in with the same port IDs.
// An abstract socket needs no privilege or clean-up, and has the scope of the network namespace.
func claim(ctx context.Context, initiator, target login.PortID) (io.Closer, error) {
	c, err := new(net.ListenConfig).ListenPacket(ctx, "unixgram", claimName(initiator, target))
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, errClaimed(initiator)
	}
	return c, err
}

// checkKernelSessions keeps a session of our own from evicting one that we have handed to the kernel.
func (h *Host) checkKernelSessions(initiator, target login.PortID) error {
	sessions, _ := h.driver.Sessions() // what cannot be read must not keep the userspace path from working
	for _, s := range sessions {
		if s.Initiator == initiator.String() && s.Target == target.String() {
			return Fail(InUse, fmt.Errorf("the kernel's %s is logged in there as initiator %v, and a second login would evict it", s.Name, initiator),
				"Log it out, or log in as another initiator with --initiator-ext HEX.")
		}
	}
	return nil
}

// checkClaims is the converse. It only connects to the claim, so that two checks never collide.
func checkClaims(ctx context.Context, initiator, target login.PortID) error {
	c, err := new(net.Dialer).DialContext(ctx, "unixgram", claimName(initiator, target))
	if errors.Is(err, syscall.ECONNREFUSED) {
		return nil
	} else if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	_ = c.Close() // nothing was sent
	return errClaimed(initiator)
}

func claimName(initiator, target login.PortID) string {
	return fmt.Sprintf("@srpinit/%v/%v", initiator, target)
}

func errClaimed(initiator login.PortID) error {
	return Fail(InUse, fmt.Errorf("another srpinit is logged in there as initiator %v, and a second login would evict it", initiator),
		"Stop it, or log in as another initiator with --initiator-ext HEX.")
}
