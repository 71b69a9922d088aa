package localport

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/login"
)

// Claim reserves a pair of port IDs, so that no other process evicts our session by logging in with them.
// It binds an abstract socket, which needs no privilege or clean-up, and has the scope of the network namespace.
func Claim(ctx context.Context, initiator, target login.PortID) (io.Closer, error) {
	c, err := new(net.ListenConfig).ListenPacket(ctx, "unixgram", claimName(initiator, target))
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, errClaimed(initiator)
	}
	return c, err
}

// CheckClaim fails if a process has claimed the port IDs. It only connects, so that two checks never collide.
func CheckClaim(ctx context.Context, initiator, target login.PortID) error {
	c, err := new(net.Dialer).DialContext(ctx, "unixgram", claimName(initiator, target))
	if errors.Is(err, syscall.ECONNREFUSED) {
		return nil
	}
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err != nil {
		return err
	}
	_ = c.Close() // nothing was sent
	return errClaimed(initiator)
}

func claimName(initiator, target login.PortID) string {
	return fmt.Sprintf("@srpinit/%v/%v", initiator, target)
}

func errClaimed(initiator login.PortID) error {
	return errcode.Wrap(errcode.InUse,
		fmt.Errorf("another srpinit is logged in there as initiator %v, and a second login would disconnect it",
			initiator),
		"Stop it, or log in as another initiator with --initiator-ext HEX.")
}
