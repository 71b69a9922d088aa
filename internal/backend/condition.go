package backend

import "time"

// Fault is the kind of a disk's Problem.
type Fault string

// The faults. A daemon of the first release sends a Problem without one.
const (
	// FaultGone is a LUN that the target has unmapped.
	FaultGone Fault = "gone"
	// FaultShrunk is a LUN that is smaller than its disk was.
	FaultShrunk Fault = "shrunk"
	// FaultChanged is a LUN that has another disk behind it.
	FaultChanged Fault = "changed"
	// FaultReserved is a LUN whose reservation keeps this host from reading or writing.
	FaultReserved Fault = "reserved"
	// FaultOffline is a disk that the kernel has given up.
	FaultOffline Fault = "offline"
	// FaultUnfenced is a disk that fails writes, because an old one may still land.
	FaultUnfenced Fault = "unfenced"
	// FaultExport is a disk whose socket or device can no longer be opened.
	FaultExport Fault = "export"
	// FaultRefusing is a LUN that fails every command, for another reason than its ALUA state, a start or a reservation.
	FaultRefusing Fault = "refusing"
	// FaultWriteLost is a disk that fails every flush, because the target has lost a write that had succeeded.
	FaultWriteLost Fault = "write_lost"
)

// Lost reports whether the disk is no longer behind its LUN, so that there is nothing to flush.
func (f Fault) Lost() bool { return f == FaultGone || f == FaultShrunk || f == FaultChanged }

// Barred reports whether the disk is still behind its LUN, but the target refuses to flush it for now.
func (f Fault) Barred() bool { return f == FaultReserved || f == FaultRefusing }

// Access is a LUN's ALUA state on one path. It is empty if the target has no ALUA, or the state is not known.
type Access string

// The ALUA states.
const (
	AccessOptimized     Access = "optimized"
	AccessNonOptimized  Access = "non-optimized"
	AccessStandby       Access = "standby"
	AccessUnavailable   Access = "unavailable"
	AccessTransitioning Access = "transitioning"
	AccessOffline       Access = "offline"
)

// Active reports whether a path in that state may carry I/O.
func (a Access) Active() bool { return a == "" || a == AccessOptimized || a == AccessNonOptimized }

// IO counts a disk's completed requests on one path, since its device or its daemon started.
type IO struct {
	Reads, Writes         uint64
	ReadBytes, WriteBytes uint64
	// ReadTime and WriteTime are the sums of the requests' latencies.
	ReadTime, WriteTime time.Duration
	// Errors counts the commands that have failed or timed out.
	Errors uint64
}

// Timer is one of the times that rule a session's recovery.
type Timer struct {
	// Name is the last part of its tunable's name, such as dev_loss_tmo.
	Name string
	// Length is negative if the timer is off.
	Length time.Duration
}

// States of a path that its userspace session is not using. While none runs, the last that did has the session's state.
const (
	// Spare could take over. It is logged in, unless the target takes no further channel.
	Spare = "spare"
	// Refused has a target that refuses logins.
	Refused = "refused"
	// Unreachable has a target that does not answer.
	Unreachable = "unreachable"
	// Drained is left unused until a login names its port.
	Drained = "drained"
)

// PathState is the condition of one of a userspace session's paths.
type PathState struct {
	// Reason explains a State other than Running and Spare.
	State, Reason string
	// DownSince is zero while the path works.
	DownSince time.Time
	// Reconnects counts the logins on this path that followed a loss.
	Reconnects uint64
	// Channels is how many it has while it runs.
	Channels int
}
