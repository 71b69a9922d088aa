// Package health compares the storage that was asked for with what works.
//
// status, doctor, up and the metrics all print its one diagnosis.
package health

import (
	"time"

	"github.com/srpinit/srpinit/internal/backend"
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

// Cause is the kind of a finding. Scripts and alert rules match it, so its values never change.
type Cause string

// Finding is one thing that is wrong.
type Finding struct {
	Level Level
	Cause Cause
	// Target is the config name of the target that it is about, if it has one. Mount is the path of such a mount.
	Target, Mount string
	// Text names the subject and the cause. Next is the step to take, if one is known.
	Text, Next string
}

// Report is the diagnosis of a host. Its lists are in a stable order.
type Report struct {
	// Level is the worst of the findings.
	Level    Level
	Findings []Finding
	Targets  []Target
	Disks    []Disk
	Mounts   []Mount
}

// Target is a target of the config file, or a service that is attached without one.
type Target struct {
	// Name is the config name. Without one, it is made of the service's IDs, and Configured is false.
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
	// Target is the Name of its [Target].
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
}

// Path is one way to a target or a disk.
type Path struct {
	// Session is such as host3 or srp0. It is empty if the path has no session.
	Session               string
	LocalPort, TargetPort string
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
}

// Mount is a mount of the config file, or another one on an SRP disk.
type Mount struct {
	Path  string
	Level Level
}
