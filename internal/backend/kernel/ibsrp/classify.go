package ibsrp

import "github.com/srpinit/srpinit/internal/errcode"

// These errors implement [errcode.Classifier].
var _ = []errcode.Classifier{new(ConflictError), ErrRefused, ErrNoPath}

// Code returns [errcode.InUse].
func (*ConflictError) Code() errcode.Code { return errcode.InUse }

// Hint says how to give the second path an initiator ID of its own.
func (e *ConflictError) Hint() string {
	return "The kernel tells the paths of one local port apart only by their initiator IDs. " +
		"Name this path alone with --initiator-ext HEX, or on InfiniBand log " + e.Session.Name +
		" out and log in again with --initiator-ext target-guid. The target's ACL must admit the new ID."
}

// refusal is the type of [ErrRefused].
type refusal string

func (r refusal) Error() string    { return string(r) }
func (refusal) Code() errcode.Code { return errcode.Refused }
func (refusal) Hint() string       { return "See dmesg." }

// noPath is the type of [ErrNoPath]. Like any unreachable target, it counts as a timeout.
type noPath string

func (n noPath) Error() string        { return string(n) }
func (n noPath) Is(target error) bool { return unreachable(n).Is(target) }
func (noPath) Code() errcode.Code     { return errcode.TimedOut }

func (noPath) Hint() string {
	return "Check dgid and pkey against `srpinit list -c`, and that the target's port is active."
}
