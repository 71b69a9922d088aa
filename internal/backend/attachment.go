package backend

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/session"
)

// Frontend is a way to offer a session's LUNs.
type Frontend string

// The frontends.
const (
	// Auto is Kernel on a port that the kernel owns, and elsewhere Ublk if that works, or else NBD.
	Auto   Frontend = "auto"
	Kernel Frontend = "kernel"
	Ublk   Frontend = "ublk"
	NBD    Frontend = "nbd"
	Socket Frontend = "socket"
)

// IsAuto reports whether f leaves the choice to srpinit. On an adapter, that is never a userspace session.
func (f Frontend) IsAuto() bool { return f == Auto || f == "" }

// Frontends is all of them.
var Frontends = []Frontend{Auto, Kernel, Ublk, NBD, Socket}

// States of an attachment. The kernel and package session name the others.
const (
	// Running carries I/O.
	Running = "running"
	// Stopped belongs to a daemon that is not running. Its I/O waits.
	Stopped = "stopped"
)

// Attachment is a session and its disks, from either backend. What is not known of it is empty.
type Attachment struct {
	Frontend Frontend
	Socket   string
	// Name, such as srp0 or host3, is the name by which to log out. Port names the local port.
	Name, Port string
	// Address is a destination in use. Paths has all of a userspace session, whose IDs are those of the first.
	Address           string
	Paths             []Path
	IOCGUID           mad.GUID
	IDExt             ioc.Extension
	Initiator, Target string
	// Reason explains a State other than Running.
	State, Reason       string
	QueueDepth          int
	Reconnects, Retries uint64
	Counters            *mad.Stats
	Disks               []Disk
	// Ours says that srpinit made the session, and Reused that it was there before this login.
	Ours, Reused bool

	// Channels is those of the path to Address. Unchecked says why a check of its path could not tell.
	Channels  int
	Unchecked string

	// DownSince is when the session stopped running.
	DownSince time.Time
	// Timers is those in force.
	Timers []Timer
	// PathStates has the condition of each of Paths. A daemon of the first release sends none.
	PathStates []PathState
	// Trouble says why I/O stalls although logins work, as when large packets vanish.
	Trouble string
	// Retired is the LUNs that stay out until a login names them.
	Retired []uint64
	// Removed is the LUNs at which a userspace session has had a disk, and removed it. One may have a disk again.
	Removed []uint64
	// Awaited is the addresses of a userspace session's logins that have not answered yet.
	Awaited []string

	// Handle is what the backend that has listed the session needs to act on it.
	Handle any
}

// Disk is a LUN, and the block device or the export that it has become.
type Disk struct {
	session.Info
	Device, Link, Export string
	// Problem says why it fails I/O, if it does.
	Problem string
	// Standby says that ALUA keeps I/O off this path.
	Standby bool
	// Fault is the kind of Problem.
	Fault Fault
	// Access is the ALUA state. A userspace session gives the best of its paths.
	Access Access
	// IO has one entry for a kernel session, and one for each of the Paths of a userspace session.
	IO []IO
	// Paths has an entry for each of the Paths of a userspace session. Daemons that use one path at a time send none.
	Paths []DiskPath
	// OtherWWID is a second name of a userspace session's disk, which the first release names otherwise than Linux does.
	OtherWWID string
	// Layout is known only of a userspace session's disk.
	Layout Layout
}

// HasWWID reports whether either of the disk's names is wwid. The empty one fits only a disk that has none.
func (d Disk) HasWWID(wwid string) bool { return d.WWID == wwid || wwid != "" && d.OtherWWID == wwid }

// Layout says which requests suit a disk. Its values are in bytes.
type Layout struct {
	// Alignment is the offset of the first whole physical block. OptimalTransfer is zero if the disk states none.
	PhysicalBlockSize, Alignment, OptimalTransfer int
}

// DiskPath is the condition of a disk on one of its session's paths.
type DiskPath struct {
	Access Access
	// Fault and Problem say why the disk does not use a path that runs.
	Fault   Fault
	Problem string
}

// Key names a session in every run. It can be a file's name.
func (a Attachment) Key() string {
	if a.Frontend == Kernel {
		return fmt.Sprintf("%v-%v-%s-%s", a.IOCGUID, a.IDExt, a.Port, a.Address)
	}
	return fmt.Sprintf("%v-%v-%s", a.IOCGUID, a.IDExt, a.Initiator)
}

// Keys returns Key, and then those of the other services that a userspace session has joined.
func (a Attachment) Keys() []string {
	keys := []string{a.Key()}
	for _, p := range a.Paths {
		if key := p.Key(); key != a.Paths[0].Key() && !slices.Contains(keys, key) {
			keys = append(keys, key)
		}
	}
	return keys
}

// HasService reports whether a leads to a service, on any of its paths.
func (a Attachment) HasService(controller mad.GUID, ext ioc.Extension) bool {
	return a.IOCGUID == controller && a.IDExt == ext ||
		slices.ContainsFunc(a.Paths, func(p Path) bool { return p.IOCGUID == controller && p.IDExt == ext })
}

// HasIDExt reports whether one of a's services has an ID extension. Any has nil.
func (a Attachment) HasIDExt(ext *ioc.Extension) bool {
	return ext == nil || a.IDExt == *ext || slices.ContainsFunc(a.Paths, func(p Path) bool { return p.IDExt == *ext })
}

// Reaches reports whether a path of a runs, and leads to one of its disks.
func (a Attachment) Reaches(d Disk) bool {
	for i, p := range d.Paths[:min(len(d.Paths), len(a.PathStates))] {
		if state := a.PathStates[i].State; p.Fault == "" && (state == Running || state == Spare) {
			return true
		}
	}
	return a.State == Running && len(d.Paths) == 0
}

// AfterUnfenced is the next step for a disk that fails writes because it cannot be fenced.
const AfterUnfenced = "to clear that, unmount it, log out, and log in again once the target has ended its old commands"

// UnfencedProblem returns the Problem of a disk whose [session.LUN.WriteErr] is err.
func UnfencedProblem(err error) string { return err.Error() + "; " + AfterUnfenced }

// Unfenced reports whether the disk's Problem comes from [UnfencedProblem]. Such a disk fails only its writes.
func (d Disk) Unfenced() bool { return strings.HasPrefix(d.Problem, session.ErrUnfenced.Error()) }

// WWIDClash reports whether two disks have one WWID, and yet may be different disks, as a clone and its origin are.
func WWIDClash(a, b session.Info) bool {
	return a.WWID != "" && a.WWID == b.WWID && (a.Number != b.Number || a.Size != b.Size || a.BlockSize != b.BlockSize)
}

// AfterClash is the next step when different LUNs have one WWID.
const AfterClash = "Give each LUN a serial number of its own on the target, and log in again. " +
	"If it is one LUN that has been resized, run `srpinit rescan`."
