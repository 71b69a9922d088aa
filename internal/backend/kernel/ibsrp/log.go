package ibsrp

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
)

// ErrRefused is a refusal whose reason is not in the part of the kernel's log that we can read.
const ErrRefused = refusal("the target refused the login, and only the kernel's log says why")

// unreachable is a retryable failure, like a timeout.
type unreachable string

func (u unreachable) Error() string        { return string(u) }
func (u unreachable) Is(target error) bool { return target == connection.ErrTimeout }

// ErrNoPath says that the subnet manager gave the kernel no path. It is retryable.
const ErrNoPath = noPath("the subnet manager gives no path to the target")

// ErrNoSM says that the subnet manager has not answered a query for a path. It is retryable.
const ErrNoSM = unreachable("the subnet manager does not answer")

// iWARP gives ib_srp only the error of its TCP connection. These failures are retryable, as the target may be starting.
const (
	// ErrIWARPReject is a refusal by the target's software.
	ErrIWARPReject = unreachable("the target refused the login, and iWARP does not say why")
	// ErrIWARPConnect says that nothing listens. Some adapters also report a refused login so.
	ErrIWARPConnect = unreachable("the target refused the TCP connection")
)

var (
	failedLine   = lazyregexp.New(`^(scsi host\d+:) ib_srp: Connection 0/\d+ to \[?([^\s\]]+)\]? failed`)
	sourceField  = lazyregexp.New(`(?:LOGIN from|sgid) ([0-9a-f:]{39})`)
	loginRejLine = lazyregexp.New(`REJECTED, reason 0x([0-9a-f]{8})`)
	cmRejLine    = lazyregexp.New(`REJ reason 0x([0-9a-f]{1,4})\b`)

	newLine = lazyregexp.New(`^scsi (host\d+): ib_srp: new target: id_ext (\w+) ioc_guid (\w+) .* dest \[?([^\s\]]+)`)
)

// cmRejections is the reasons that ib_srp logs by name.
var cmRejections = map[string]connection.RejectReason{
	"stale connection":                  ib.RejectStale,
	"IB_CM_REJ_PORT_REDIRECT":           ib.RejectPortRedirect,
	"IB_CM_REJ_CONSUMER_DEFINED":        ib.RejectConsumer,
	"IB_CM_REJ_DUPLICATE_LOCAL_COMM_ID": 30,
}

// explain returns the reason behind the error of a write to add_target.
func explain(r Request, err error, log []string) error {
	text := failedLogin(r, log)
	switch {
	case errors.Is(err, unix.EAGAIN) && !r.Dest.IsValid(): // for a moment after each event on the port
		return fmt.Errorf("%w yet, as the port or the subnet manager has just changed", ErrNoSM)
	case errors.Is(err, unix.EAGAIN):
		return unreachable("the port has just changed, and the kernel cannot find a route yet")
	case strings.Contains(text, "Path record query failed") && errors.Is(err, unix.ETIMEDOUT):
		return fmt.Errorf("%w the kernel's query for a path", ErrNoSM)
	case strings.Contains(text, "Path record query failed"):
		return fmt.Errorf("%w in partition %04x", ErrNoPath, uint16(r.pkey()))
	case strings.Contains(text, "Sending CM REQ failed"), errors.Is(err, unix.EHOSTUNREACH),
		errors.Is(err, unix.ETIMEDOUT) && r.Dest.IsValid():
		return fmt.Errorf("%w from %s", connection.ErrTimeout, r.Address())
	case errors.Is(err, unix.ENXIO):
		return unreachable(fmt.Sprintf("no neighbour answers for the address %v", r.Dest.Addr()))
	case errors.Is(err, unix.ECONNREFUSED):
		return ErrIWARPConnect
	case errors.Is(err, unix.ECONNRESET):
		initiator, target, _ := r.Identity.PortIDs(r.Target) // Line has checked the class
		return rejection(initiator, target, text)
	}
	return fmt.Errorf("the kernel's login failed, and dmesg may say why: %w", err)
}

func rejection(initiator, target login.PortID, text string) error {
	if strings.Contains(text, "max_it_iu_len too large") {
		return &login.RejectError{Reason: srp.RejectIUTooLarge, Initiator: initiator, Target: target}
	}
	if m := loginRejLine.FindStringSubmatch(text); m != nil {
		reason, _ := strconv.ParseUint(m[1], 16, 32)
		return &login.RejectError{Reason: login.RejectReason(reason), Initiator: initiator, Target: target}
	}
	if m := cmRejLine.FindStringSubmatch(text); m != nil {
		reason, _ := strconv.ParseUint(m[1], 16, 16)
		return &connection.RejectError{Reason: connection.RejectReason(reason)}
	}
	if strings.Contains(text, loggedAsReason(unix.ECONNREFUSED)) {
		return ErrIWARPConnect
	}
	if strings.Contains(text, loggedAsReason(unix.ECONNRESET)) {
		return fmt.Errorf("login of initiator %v: %w", initiator, ErrIWARPReject)
	}
	for name, reason := range cmRejections {
		if strings.Contains(text, name) {
			return &connection.RejectError{Reason: reason}
		}
	}
	return fmt.Errorf("login of initiator %v: %w", initiator, ErrRefused)
}

// loggedAsReason returns how ib_srp logs an error that it takes for the reason of a rejection.
func loggedAsReason(errno unix.Errno) string { return fmt.Sprintf("REJ reason 0x%x", -uint32(errno)) }

// failedLogin returns the log of the last failed login that can have been r's. Other ports may be logging in
// too, and only an attempt's last line names its destination. Its host's number is free for the next at once.
func failedLogin(r Request, log []string) string {
	dest := r.Target.Addr.GID
	if r.Dest.IsValid() {
		dest = r.Dest.Addr().As16()
	}
	for end, line := range slices.Backward(log) {
		m := failedLine.FindStringSubmatch(line)
		if m == nil || parseGID(m[2]) != dest {
			continue
		}
		var text string
		for _, line := range slices.Backward(log[:end]) {
			if !strings.HasPrefix(line, m[1]) {
				continue
			} else if failedLine.MatchString(line) {
				break
			}
			text = line + "\n" + text
		}
		source := sourceField.FindStringSubmatch(text)
		if source == nil || parseGID(source[1]).GUID() == r.Identity.GUID {
			return text
		}
	}
	return ""
}

// loggedAddress returns the address that the kernel logged for an RDMA-CM session, if the log still has it.
func loggedAddress(s Session, log []string) netip.Addr {
	for _, line := range slices.Backward(log) {
		m := newLine.FindStringSubmatch(line)
		if m != nil && m[1] == s.Name && m[2] == s.IDExt.String() && m[3] == s.IOCGUID.String() {
			addr, _ := netip.ParseAddr(m[4])
			return addr
		}
	}
	return netip.Addr{}
}

func parseGID(s string) mad.GID {
	addr, _ := netip.ParseAddr(s)
	return addr.As16()
}
