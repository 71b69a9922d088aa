package errcode

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
	"github.com/srpinit/srpinit/session"
)

// Classify returns both [Of] and [Hint]. The outermost [Wrap] decides, and without one the cause does.
func Classify(err error) (code Code, hint string) {
	if c, ok := errors.AsType[*coded](err); ok {
		return c.code, c.hint
	}
	if rej, ok := errors.AsType[*login.RejectError](err); ok {
		return Refused, afterLoginReject(rej)
	}
	if rej, ok := errors.AsType[*connection.RejectError](err); ok {
		return Refused, afterCMReject(rej.Reason)
	}
	if hint := verbsHint(err); hint != "" {
		return Failed, hint
	}
	if code, hint := classifyKernel(err); hint != "" {
		return code, hint
	}
	switch {
	case errors.Is(err, ioc.ErrUnsupported):
		return NotFound, "If a target does run there, name it in full: id_ext=HEX,ioc_guid=HEX,dest=HOST:PORT."
	case errors.Is(err, login.ErrClass):
		return Failed, "If you know which order of port IDs it expects, say so with --io-class 0100 or --io-class ff00."
	case errors.Is(err, mad.ErrTimeout), errors.Is(err, connection.ErrTimeout):
		return TimedOut, checkTarget
	case errors.Is(err, session.ErrTimeout):
		return TimedOut, CheckMTU
	case errors.Is(err, connection.ErrDisconnected):
		return Failed, "The target ends a session when its port is disabled, " +
			"or when another host logs in with the same initiator ID."
	case errors.Is(err, syscall.EADDRINUSE):
		return InUse, "Stop that process, or choose another --socket."
	}
	return Failed, ""
}

// classifyKernel covers the kernel's ports and sessions.
func classifyKernel(err error) (code Code, hint string) {
	own := findClassifier(err)
	switch {
	case errors.Is(err, umad.ErrDown):
		return Failed, "Check the cable and the switch port; `rdma link` shows the state."
	case errors.Is(err, umad.ErrNoSM):
		return Failed, "Start a subnet manager on this fabric, such as opensm, or wait for it."
	case errors.Is(err, umad.ErrNoDevice):
		return Failed, "As root, run: modprobe ib_umad"
	case own != nil:
		return own.Code(), own.Hint()
	case errors.Is(err, blockdev.ErrHeld):
		return InUse, "Unmount or release it first. --force logs out anyway, and loses what is not yet written."
	case errors.Is(err, blockdev.ErrBlocked):
		return InUse, "Wait for the path to return. --force logs out anyway, and loses those writes."
	case errors.Is(err, blockdev.ErrFlush):
		return Failed, "--force logs out anyway, and loses what is not yet written."
	}
	return Failed, ""
}

// afterLoginReject goes by what Linux's target means by each reason, which is not what the standard does.
func afterLoginReject(rej *login.RejectError) string {
	switch rej.Reason {
	case srp.RejectChannelLimit:
		return fmt.Sprintf("This initiator is probably missing from the target's ACL. Add its port ID there: 0x%v",
			rej.Initiator)
	case srp.RejectInsufficientResources:
		return "The target port is probably disabled. Enable it on the target, or wait if the target is starting."
	case srp.RejectUnableToAssociate:
		return fmt.Sprintf("The target has no port with ID %v. Compare id_ext, ioc_guid and io_class with `srpinit list`.",
			rej.Target)
	case srp.RejectIUTooLarge:
		return "It refuses even the smallest message size. Check the target's configuration."
	default:
		return "The target's log may say why."
	}
}

func afterCMReject(reason connection.RejectReason) string {
	switch reason {
	case ib.RejectInvalidServiceID:
		return "The port is probably wrong. " +
			"On a Linux target it is in /sys/kernel/config/target/srpt/discovery_auth/rdma_cm_port."
	case ib.RejectInvalidGID:
		return "The target does not know the path's GID. " +
			"Check that it reaches this machine through the port that srpinit connected to. Check --pkey too."
	case ib.RejectNoResources, ib.RejectNoQP:
		return "The target is out of connections. Log other initiators out, or lower their channel counts."
	default:
		return "The target's log may say why."
	}
}

// Classifier is an error that knows its own code and hint. Any [Wrap], and any rejection by a target, wins over it.
type Classifier interface {
	error
	Code() Code
	Hint() string
}

// findClassifier returns the Classifier in err's tree that says most, or nil.
// A conflict says more than a refusal, and that more than a timeout.
func findClassifier(err error) (best Classifier) {
	rank := func(c Classifier) int { return slices.Index([]Code{TimedOut, Refused, InUse}, c.Code()) }
	best, _ = err.(Classifier) //nolint:errorlint // the loop below walks the tree
	causes := Split(err)
	if cause := errors.Unwrap(err); cause != nil {
		causes = []error{cause}
	}
	for _, cause := range causes {
		c := findClassifier(cause)
		if c != nil && (best == nil || rank(c) > rank(best)) {
			best = c
		}
	}
	return best
}
