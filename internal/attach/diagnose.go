package attach

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
	"github.com/srpinit/srpinit/session"
)

// Kind is a class of failure. Its value is the command line's exit code.
type Kind int

// The kinds.
const (
	Failed Kind = 1 + iota
	BadInput
	NotFound
	Refused
	TimedOut
	InUse
	Partial
)

type failure struct {
	error
	kind Kind
	next string
}

func (f *failure) Unwrap() error { return f.error }

// Fail gives err a kind and a next step, for Diagnose to find.
func Fail(kind Kind, err error, next string) error { return &failure{err, kind, next} }

// WithTimeout is [context.WithTimeout] with a cause that Diagnose explains.
func WithTimeout(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	cause := Fail(TimedOut, fmt.Errorf("%w after %v", errDeadline, d), checkAny+moreTime)
	return context.WithTimeoutCause(ctx, d, cause)
}

var errDeadline = errors.New("timed out")

const moreTime = " --timeout allows more time."

const (
	// checkAny is for a timeout whose fabric is not known.
	checkAny  = "Check that the target is up; `srpinit doctor` shows how far it can be reached."
	checkPeer = "Check the address, that the target is up with RoCEv2 on that interface, and that no firewall drops UDP port 4791."
	checkSM   = "Check that the subnet manager runs and is not overloaded; sminfo shows it."
	checkMTU  = "If the target's link has a smaller MTU than ours, try --set path.mtu=1024. Otherwise see the target's log."
)

// explainScan covers a session that hangs or ends at its first large packet.
func explainScan(err error) error {
	if kind, _ := Diagnose(err); kind == TimedOut || errors.Is(err, connection.ErrDisconnected) {
		return Fail(kind, err, checkMTU)
	}
	return err
}

// explain covers a refused login of our own, such as one by IB CM to a target that listens only through RDMA CM.
func (p Path) explain(err error) error {
	if rej, ok := errors.AsType[*connection.RejectError](err); ok && rej.Reason == ib.RejectInvalidServiceID && !ib.IsPortService(p.ServiceID) {
		return Fail(Refused, err, fmt.Sprintf("On RoCE, Linux's target listens on a port, not a service ID: name it as %s.", net.JoinHostPort(p.Address, "PORT")))
	}
	return withACLNames(withChannels(onRoCE(err), 1), p.origin())
}

// withChannels says what a login asks of a target that has run out of connections.
func withChannels(err error, channels int) error {
	rej, ok := errors.AsType[*connection.RejectError](err)
	switch {
	case !ok || rej.Reason != ib.RejectNoResources && rej.Reason != ib.RejectNoQP:
		return err
	case channels == 1:
		return Fail(Refused, err, afterCMReject(rej.Reason)+" This login asks for only 1 channel.")
	}
	return Fail(Refused, err, fmt.Sprintf("%s This login asks for up to %d channels: try --set kernel.ch_count=%d.", afterCMReject(rej.Reason), channels, channels/2))
}

// Diagnose returns the kind of a failure and the user's next step, which may be empty.
func Diagnose(err error) (kind Kind, next string) {
	if f, ok := errors.AsType[*failure](err); ok {
		return f.kind, f.next
	}
	if rej, ok := errors.AsType[*login.RejectError](err); ok {
		return Refused, afterLoginReject(rej)
	}
	if rej, ok := errors.AsType[*connection.RejectError](err); ok {
		return Refused, afterCMReject(rej.Reason)
	}
	if kind, next := diagnoseKernel(err); next != "" {
		return kind, next
	}
	switch {
	case errors.Is(err, ioc.ErrUnsupported):
		return NotFound, "If a target does run there, name it in full: id_ext=HEX,ioc_guid=HEX,dest=HOST:PORT."
	case errors.Is(err, login.ErrClass):
		return Failed, "If you know which order of port IDs it expects, say so with --io-class 0100 or --io-class ff00."
	case errors.Is(err, mad.ErrTimeout), errors.Is(err, connection.ErrTimeout):
		return TimedOut, checkAny
	case errors.Is(err, session.ErrTimeout):
		return TimedOut, checkMTU
	case errors.Is(err, connection.ErrDisconnected):
		return Failed, "The target ends a session when its port is disabled, or when another host logs in with the same initiator ID."
	case errors.Is(err, syscall.EADDRINUSE):
		return InUse, "Stop that process, or choose another --socket."
	}
	return Failed, ""
}

// diagnoseKernel covers the kernel's ports and sessions.
func diagnoseKernel(err error) (kind Kind, next string) {
	if conflict, ok := errors.AsType[*ibsrp.ConflictError](err); ok {
		return InUse, "The kernel tells the paths of one local port apart only by their initiator IDs. Name this path alone with --initiator-ext HEX, or on " +
			"InfiniBand log " + conflict.Session.Name + " out and log in again with --initiator-ext target-guid. The target's ACL must admit the new ID."
	}
	switch {
	case errors.Is(err, umad.ErrDown):
		return Failed, "Check the cable and the switch port; `rdma link` shows the state."
	case errors.Is(err, umad.ErrNoSM):
		return Failed, "Start a subnet manager on this fabric, such as opensm, or wait for it."
	case errors.Is(err, umad.ErrNoDevice):
		return Failed, "As root, run: modprobe ib_umad"
	case errors.Is(err, ibsrp.ErrRefused):
		return Refused, "See dmesg."
	case errors.Is(err, ibsrp.ErrNoPath):
		return TimedOut, "Check dgid and pkey against `srpinit list -c`, and that the target's port is active."
	case errors.Is(err, blockdev.ErrHeld):
		return InUse, "Unmount or release it first. --force logs out anyway, and loses what is not yet written."
	case errors.Is(err, blockdev.ErrBlocked):
		return InUse, "Wait for the path to return. --force logs out anyway, and loses those writes."
	case errors.Is(err, blockdev.ErrFlush):
		return Failed, "--force logs out anyway, and loses what is not yet written."
	}
	return Failed, ""
}

// needsRoot explains a lack of permission for the kernel's devices and files.
func needsRoot(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		return Fail(Failed, err, "The kernel's RDMA ports and sessions need root.")
	}
	return err
}

// onRoCE gives a timeout the advice for RoCE, unless it has better.
func onRoCE(err error) error {
	kind, next := Diagnose(err)
	if rest, general := strings.CutPrefix(next, checkAny); general {
		return Fail(kind, err, checkPeer+rest)
	}
	return err
}

// explainRDMACMLogin covers the kernel's login to an IP address, which may be on either fabric.
func (h *Host) explainRDMACMLogin(r ibsrp.Request, err error) error {
	if slices.ContainsFunc(h.adapters(), func(a adapter) bool { return a.RoCE && a.port() == r.Port }) {
		return onRoCE(err)
	}
	return onInfiniBand(err, "Check the address, and that the target answers a ping over IPoIB.")
}

// onInfiniBand gives a timeout the advice for its place on InfiniBand.
func onInfiniBand(err error, next string) error {
	if errors.Is(err, errDeadline) {
		next += moreTime
	}
	if kind, _ := Diagnose(err); kind == TimedOut && !errors.Is(err, ibsrp.ErrNoPath) {
		return Fail(kind, err, next)
	}
	return err
}

// afterLoginReject goes by what Linux's target means by each reason, which is not what the standard does.
func afterLoginReject(rej *login.RejectError) string {
	switch rej.Reason {
	case srp.RejectChannelLimit:
		return fmt.Sprintf("This initiator is probably missing from the target's ACL. Add its port ID there: 0x%v", rej.Initiator)
	case srp.RejectInsufficientResources:
		return "The target port is probably disabled. Enable it on the target, or wait if the target is starting."
	case srp.RejectUnableToAssociate:
		return fmt.Sprintf("The target has no port with ID %v. Compare id_ext, ioc_guid and io_class with `srpinit list`.", rej.Target)
	case srp.RejectIUTooLarge:
		return "It refuses even the smallest message size. Check the target's configuration."
	default:
		return "The target's log may say why."
	}
}

func afterCMReject(reason connection.RejectReason) string {
	switch reason {
	case ib.RejectInvalidServiceID:
		return "The port is probably wrong. On a Linux target it is in /sys/kernel/config/target/srpt/discovery_auth/rdma_cm_port."
	case ib.RejectInvalidGID:
		return "The target does not know the path's GID. " +
			"Check that it reaches this machine through the port that was dialled. Check --pkey too."
	case ib.RejectNoResources, ib.RejectNoQP:
		return "The target is out of connections. Log other initiators out, or lower their channel counts."
	default:
		return "The target's log may say why."
	}
}
