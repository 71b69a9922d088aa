// Package health compares the storage that was asked for with what works.
//
// status, doctor, up and the metrics all print its one diagnosis.
package health

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
)

// Level says how well something works. A higher one is worse.
type Level int

// The levels.
const (
	// OK has all that was asked for.
	OK Level = iota
	// Degraded does its I/O, but lacks a path or something optional.
	Degraded
	// Failed cannot do I/O that was asked for.
	Failed
)

func (l Level) String() string { return [...]string{"ok", "degraded", "failed"}[l] }

// Finding is one thing that is wrong.
type Finding struct {
	Level Level
	Cause Cause
	// Target is the Name of the [Target] that it is about, if there is one. Mount is the path of such a mount.
	Target, Mount string
	// Disk is the Name of the [Disk] that it is about, and LocalPort and TargetPort name such a path.
	Disk, LocalPort, TargetPort string
	// Text names the subject and the cause. Next is the step to take, if one is known. Each is one printable line.
	Text, Next string
	// Since is when its path went down, if that is known.
	Since time.Time

	disk *group
	path pathID
}

// Err returns the finding as a failure, whose hint is the next step.
func (f Finding) Err() error { return errcode.Wrap(errcode.Failed, errors.New(f.Text), f.Next) }

// Report is the diagnosis of a host. Its lists are in a stable order.
type Report struct {
	// Level is the worst of the findings, which come worst first.
	Level    Level
	Findings []Finding
	Targets  []Target
	Disks    []Disk
	Mounts   []Mount
	// Drains and Unreadable are those of the [Input].
	Drains     []resolve.Drain
	Unreadable error
}

// Target is a target of the config file, or a service that is attached without one.
type Target struct {
	// Name is the config name. Without one, it is IOCGUID-IDEXT, and Configured is false.
	Name       string
	Configured bool
	Level      Level
	// Wanted is how many paths it should have, and Running how many of them work.
	Wanted, Running int
	// Paths includes those that are lost or drained. They have no Device, Access or IO.
	Paths []Path
}

// Disk is one logical unit over all its paths.
type Disk struct {
	// Target is the Name of its [Target]. Of several, it is the first.
	Target string
	WWID   string
	LUN    uint64
	Size   int64
	// Device is what to use: the multipath map if there is one, or else a block device or an export's URI.
	Device   string
	ReadOnly bool
	// Mounts is the directories of the file systems on it.
	Mounts          []string
	Level           Level
	Wanted, Running int
	Paths           []Path

	group *group
}

// Name returns the best name that the disk has.
func (d Disk) Name() string { return cmp.Or(d.Device, d.WWID, fmt.Sprint("LUN ", d.LUN)) }

// Path is one way to a target or a disk.
type Path struct {
	// Session is such as host3 or srp0. It is empty if the path has no session.
	Session               string
	LocalPort, TargetPort string
	// Foreign says that another program has made the session.
	Foreign bool
	// Reason explains a State that does not work.
	State, Reason string
	// Works says that the path carries I/O, or could take it over.
	Works bool
	// DownSince is zero while the path works, or if the time is not known.
	DownSince  time.Time
	Timers     []backend.Timer
	Reconnects uint64

	Device string
	Access backend.Access
	IO     backend.IO

	id pathID
	// alone says that its State is a fault which the disk does not have on all paths.
	alone bool
	// awaitedBy is the session whose login by hand has named it, if it has been silent since.
	awaitedBy string
}

// States of a path, besides those of a session, those of [backend.PathState], and a disk's [backend.Fault].
const (
	// Lost is wanted, and has no session.
	Lost = "lost"
	// Stalled is logged in, but its I/O does not complete.
	Stalled = "stalled"
	// Absent has a session that does not show the disk.
	Absent = "absent"
	// Retired is like Absent, because a logout has taken the disk out.
	Retired = "retired"
	// Faulty is one that dm-multipath has failed.
	Faulty = "faulty"
	// Broken has a disk with a problem of no known kind.
	Broken = "broken"
	// Unused is not in its disk's multipath map.
	Unused = "unused"
)

// Mount is a mount of the config file, or another one on an SRP disk.
type Mount struct {
	Path  string
	Level Level
}
