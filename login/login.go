// Package login opens SRP channels. [Dial] makes one attempt;
// [Each] applies the retry policy to every service entry.
package login

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

// Config shapes a login request. A zero field takes its default.
type Config struct {
	// MessageSize is the largest IU to ask for (8260). The target's profile may lower it.
	MessageSize int
	// NoImmediateData makes the target fetch even small writes.
	NoImmediateData bool
	// Multichannel keeps other sessions with the same port IDs. Without it, the target evicts them.
	Multichannel bool
}

// Limits is what a channel may do.
type Limits struct {
	// Credits is the target's initial request limit.
	Credits int
	// QueueDepth is the profile's limit on outstanding requests, or zero.
	QueueDepth int
	// MessageSize is the largest IU that may be sent.
	MessageSize int
	// ImmediateOffset is where immediate data starts in a command, or zero if there may be none.
	ImmediateOffset int
}

// Conn is a channel that has been logged in.
type Conn struct {
	*connection.Conn
	Initiator, Target PortID
	Limits            Limits
	// Multichannel says that the login has asked the target to keep other channels.
	Multichannel bool
}

// RejectReason is the 32-bit reason in an SRP_LOGIN_REJ.
type RejectReason = srp.RejectReason

// RejectError is a target's refusal of a login.
type RejectError struct {
	Reason            RejectReason
	Initiator, Target PortID
}

// Error describes the refusal. It starts with what Linux's target means by a reason,
// where that is not what the standard does.
func (e *RejectError) Error() string {
	refused := fmt.Sprintf("login of initiator %v refused: reason", e.Initiator)
	switch e.Reason {
	case srp.RejectChannelLimit:
		return fmt.Sprintf("the target probably has no ACL for this initiator: %s 0x%08x", refused, uint32(e.Reason))
	case srp.RejectInsufficientResources:
		return fmt.Sprintf("the target port is probably disabled: %s %v", refused, e.Reason)
	default:
		return fmt.Sprintf("%s %v", refused, e.Reason)
	}
}

// immediateOffset is where immediate data starts. It is Linux's choice, and so the one that targets are tested with.
const immediateOffset = 68

// Dial logs in to t once, with smaller messages if the target asks for them.
// A refusal is a [*RejectError] or a [*connection.RejectError].
func Dial(ctx context.Context, cm *connection.Manager, id Identity, t Target, cfg Config) (*Conn, error) {
	return DialWith(ctx, cm, id, t, cfg)
}

// DialWith is [Dial] with any dialer, such as that of package verbs.
func DialWith(ctx context.Context, cm connection.Dialer, id Identity, t Target, cfg Config) (*Conn, error) {
	initiator, target, err := id.PortIDs(t)
	if err != nil {
		return nil, err
	}
	size := cmp.Or(cfg.MessageSize, defaults.MaxIULen)
	size = min(size, cmp.Or(t.MessageSize, size))
	if size < srp.MinIULen {
		return nil, fmt.Errorf("messages are limited to %d bytes, and a command needs %d", size, srp.MinIULen)
	}
	req := srp.LoginReq{Formats: srp.FormatsDirect, Multichannel: cfg.Multichannel, Initiator: initiator, Target: target}
	attempt := func() (*Conn, error) {
		req.MaxIULen = uint32(size)
		req.Immediate = false
		req.ImmediateOffset = 0
		if !cfg.NoImmediateData && size > immediateOffset {
			req.Immediate, req.ImmediateOffset = true, immediateOffset
		}
		return request(ctx, cm, t, &req)
	}
	conn, err := attempt()
	for _, smaller := range append(defaults.SmallerIULens(), srp.MinIULen) {
		if rej, ok := errors.AsType[*RejectError](err); ok && rej.Reason == srp.RejectIUTooLarge && smaller < size {
			size = smaller
			conn, err = attempt()
		}
	}
	return conn, err
}

func request(ctx context.Context, cm connection.Dialer, t Target, req *srp.LoginReq) (*Conn, error) {
	private := req.Append(nil)
	if ib.IsPortService(t.Service) {
		private = (*srp.LoginReqRDMA)(req).Append(nil)
	}
	conn, reply, err := cm.Dial(ctx, t.Addr, t.Service, private)
	if err != nil {
		var refusal srp.LoginRej
		rej, ok := errors.AsType[*connection.RejectError](err)
		if ok && rej.Reason == ib.RejectConsumer && refusal.Parse(rej.Private) == nil {
			return nil, &RejectError{refusal.Reason, req.Initiator, req.Target}
		}
		return nil, err
	}
	limits, err := granted(req, reply)
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	limits.QueueDepth = t.QueueDepth
	return &Conn{conn, req.Initiator, req.Target, limits, req.Multichannel}, nil
}

func granted(req *srp.LoginReq, reply []byte) (Limits, error) {
	var rsp srp.LoginRsp
	if err := rsp.Parse(reply); err != nil {
		return Limits{}, fmt.Errorf("the service is not an SRP target: %w", err)
	}
	if rsp.MaxITIULen < srp.MinIULen {
		return Limits{}, fmt.Errorf("the target grants messages of %d bytes, and a command needs %d", rsp.MaxITIULen,
			srp.MinIULen)
	}
	limits := Limits{Credits: int(rsp.RequestLimit), MessageSize: int(min(rsp.MaxITIULen, req.MaxIULen))}
	if rsp.Immediate && req.Immediate {
		limits.ImmediateOffset = int(req.ImmediateOffset)
	}
	return limits, nil
}
