package attach

import (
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
	c, err := new(net.ListenConfig).ListenPacket(ctx, "unixgram", fmt.Sprintf("@srpinit/%v/%v", initiator, target))
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, Fail(InUse, fmt.Errorf("another srpinit is logged in there as initiator %v, and a second login would evict it", initiator),
			"Stop it, or log in as another initiator with --initiator-ext HEX.")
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

// checkClaims is the converse.
func (h *Host) checkClaims(ctx context.Context, initiator, target login.PortID) error {
	h.mu.Lock() // or two of our own checks could collide
	defer h.mu.Unlock()
	c, err := claim(ctx, initiator, target)
	if err != nil {
		return err
	}
	return c.Close()
}
