// Package backend defines what the two ways to run a session have in common.
//
// Package kernel hands sessions to ib_srp. Package user runs them in this process, and the daemon's client offers those
// of the daemon as a [Backend]. Each describes a session and its disks as an [Attachment].
package backend

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
)

// Backend keeps sessions that outlive a command.
type Backend interface {
	// Attach logs in to the targets and waits for their disks.
	// Whatever could not be attached is in failures, and the rest is attached all the same.
	Attach(
		ctx context.Context, targets []config.Target, o resolve.Options, w AttachOptions,
	) (attached []Attachment, failures []error)
	// List returns all its sessions, whoever made them.
	List(ctx context.Context) ([]Attachment, error)
	// Rescan picks up added, removed and grown LUNs, and returns a as it then is.
	Rescan(ctx context.Context, a Attachment) (Attachment, error)
	// Logout flushes a's disks and ends it. Unless forced, it fails if a disk is in use.
	Logout(ctx context.Context, a Attachment, force bool) error
	// LeadsTo reports whether a has the destination, source and initiator that t states. dest is t's IP address.
	LeadsTo(a Attachment, t config.Target, dest netip.AddrPort) bool
}

// AttachOptions says how a login presents the LUNs.
type AttachOptions struct {
	Frontend Frontend
	Socket   string // absolute
	ReadOnly bool
	// Join vouches that LUNs with one WWID are one disk, even behind different IOC GUIDs or LUN numbers.
	// It is for userspace sessions.
	Join bool
	// Exclusive refuses a path that is already attached.
	Exclusive bool
	// Adopt has the daemon and a rescan look after the LUNs of a kernel session that another program has made.
	// It is for a config file, and so also accepts a session whose LUNs have all been retired.
	Adopt bool
}

// ErrAttached refuses a login that must have a path to itself.
var ErrAttached = errcode.Wrap(errcode.InUse,
	errors.New("it is already attached, and a second session would log it out"), "Leave --foreground out.")

// NotAttached returns the error for a name that belongs to no session.
func NotAttached(name string) error {
	return errcode.Wrap(errcode.NotFound, fmt.Errorf("%.200s is not attached", name),
		"`srpinit status` shows what is attached.")
}

// ErrNoPath refuses work that needs a session's target.
var ErrNoPath = errcode.Wrap(errcode.TimedOut, errors.New("its path is down"), "`srpinit status` shows why.")

// AfterSlowFlush is the next step when a logout runs out of time.
const AfterSlowFlush = "The path may be down. --force logs out anyway, and loses what is not yet written."

// CheckLUNs fails unless there is a disk, and one at each wanted LUN.
func CheckLUNs[D any](wanted []uint64, disks []D, number func(D) uint64, initiator string) error {
	absent := slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(wanted))), func(n uint64) bool {
		return slices.ContainsFunc(disks, func(d D) bool { return number(d) == n })
	})
	what := "no disk"
	if len(absent) > 0 {
		what += " at LUN " + strings.Trim(fmt.Sprint(absent), "[]")
	} else if len(disks) > 0 {
		return nil
	}
	return errcode.Wrap(errcode.NotFound, fmt.Errorf("the login worked, but the target shows %s", what),
		fmt.Sprintf("Check which LUNs the target maps to initiator %s.", initiator))
}

// cleanupTime is our choice: it bounds what must be done even when the deadline has passed.
const cleanupTime = 30 * time.Second

// CleanupContext returns a context for work that must be done although ctx may have ended.
func CleanupContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), cleanupTime)
}
