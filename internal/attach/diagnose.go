package attach

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// explain covers a refused login of our own, such as one by IB CM to a target that listens only through RDMA CM.
func (p Path) explain(err error) error {
	if rej, ok := errors.AsType[*connection.RejectError](err); ok && rej.Reason == ib.RejectInvalidServiceID && !ib.IsPortService(p.ServiceID) {
		return errcode.Wrap(errcode.Refused, err, fmt.Sprintf("On RoCE, Linux's target listens on a port, not a service ID: name it as %s.", net.JoinHostPort(p.Address, "PORT")))
	}
	return withACLNames(withChannels(errcode.OnRoCE(err), 1), p.origin())
}

// withChannels says what a login asks of a target that has run out of connections.
func withChannels(err error, channels int) error {
	rej, ok := errors.AsType[*connection.RejectError](err)
	switch {
	case !ok || rej.Reason != ib.RejectNoResources && rej.Reason != ib.RejectNoQP:
		return err
	case channels == 1:
		return errcode.Wrap(errcode.Refused, err, errcode.Hint(rej)+" This login asks for only 1 channel.")
	}
	return errcode.Wrap(errcode.Refused, err, fmt.Sprintf("%s This login asks for up to %d channels: try --set kernel.ch_count=%d.", errcode.Hint(rej), channels, channels/2))
}

// explainRDMACMLogin covers the kernel's login to an IP address, which may be on either fabric.
func (h *Host) explainRDMACMLogin(r ibsrp.Request, err error) error {
	if slices.ContainsFunc(h.ports.Adapters(), func(a localport.Adapter) bool { return a.RoCE && a.ID() == localport.ID(r.Port) }) {
		return errcode.OnRoCE(err)
	}
	return onInfiniBand(err, "Check the address, and that the target answers a ping over IPoIB.")
}

// onInfiniBand gives a timeout the advice for its place on InfiniBand.
func onInfiniBand(err error, next string) error {
	if errors.Is(err, ibsrp.ErrNoPath) {
		return err
	}
	return errcode.OnTimeout(err, next)
}
