package attach

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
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

// Frontends is all of them.
var Frontends = []Frontend{Auto, Kernel, Ublk, NBD, Socket}

// States of an attachment. The kernel and package session name the others.
const (
	// Running carries I/O.
	Running = ibsrp.Running
	// Stopped belongs to a resident service that is not running. Its I/O waits.
	Stopped = "stopped"
)

// Attachment is a session and its disks, on either data path. What is not known of it is empty.
type Attachment struct {
	Frontend Frontend
	Socket   string
	// Path is the name by which to log out, and Port that of the local port.
	Path, Port string
	// Address is the destination in use. Paths has all of a session that fails over.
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

	// Channels is known for the kernel's sessions. Unchecked says why [Host.CheckPaths] could not tell.
	Channels  int    `json:",omitempty"`
	Unchecked string `json:",omitempty"`

	kernel ibsrp.Session
}

// Disk is a LUN, and the block device or the export that it has become.
type Disk struct {
	session.Info
	Device, Link, Export string
	// Problem says why it fails all I/O, if it does.
	Problem string
	// Standby says that ALUA keeps I/O off this path.
	Standby bool `json:",omitempty"`
}

// Wish is what a login wants made of the LUNs.
type Wish struct {
	Frontend Frontend
	Socket   string // absolute
	ReadOnly bool
	// Exclusive refuses a path that is already attached.
	Exclusive bool
}

// Resident is the service that keeps srpinit's own sessions. All but Attached, Discover, Plan and Probe start it if need be.
type Resident interface {
	Attach(ctx context.Context, targets []config.Target, o resolve.Options, w Wish) ([]Attachment, []error)
	Attached(ctx context.Context) ([]Attachment, error)
	// Discover returns nil if the service is not running.
	Discover(ctx context.Context, hosts []string) []resolve.Unit
	// Plan and Probe are those of [Host]. ok is false if the service is not running, or cannot stand in.
	Plan(ctx context.Context, targets []config.Target, o resolve.Options) (services []*Service, failures []error, ok bool)
	Probe(ctx context.Context, p Path) (found Probe, ok bool)
	// Settle waits a little for a session that has no path, as it has none just after a takeover.
	Settle(ctx context.Context, path string) (Attachment, error)
	Logout(ctx context.Context, path string, force bool) error
	// Rescan removes a disk that has a Problem only if its device is among unused.
	Rescan(ctx context.Context, path string, unused []string) (Attachment, error)
}

// holder is a data path, as far as it keeps sessions that outlive a command.
type holder interface {
	// leadsTo reports whether a has the destination, source and initiator that t states. dest is its address, resolved.
	leadsTo(a Attachment, t config.Target, dest netip.AddrPort) bool
	logout(ctx context.Context, a Attachment, force bool) error
	rescan(ctx context.Context, a Attachment) (Attachment, error)
}

func (h *Host) holder(a Attachment) holder {
	if a.Frontend == Kernel {
		return kernelHolder{h}
	}
	return residentHolder{h}
}

// Attach logs in to the targets and waits for their disks, which stay when the process has gone.
// Whatever could not be attached is in failures, and the rest is attached all the same.
func (h *Host) Attach(ctx context.Context, targets []config.Target, o resolve.Options, w Wish) (attached []Attachment, failures []error) {
	if len(o.Known) > 0 {
		h.ports.UseWatched()
	}
	var kernels, ours []config.Target
	for i, kernel := range fanout.Map(resolve.ParallelHosts, targets, func(t config.Target) bool {
		return w.Frontend == Kernel || w.Frontend == Auto && h.Resolver.NeedsAdapter(ctx, t)
	}) {
		if kernel {
			kernels = append(kernels, targets[i])
		} else {
			ours = append(ours, targets[i])
		}
	}
	var more []Attachment
	var moreFailures []error
	var both sync.WaitGroup
	if len(ours) > 0 {
		both.Go(func() { more, moreFailures = residentHolder{h}.attach(ctx, ours, o, w) })
	}
	if len(kernels) > 0 {
		attached, failures = h.attachKernel(ctx, kernels, o, w)
	}
	both.Wait()
	return append(attached, more...), append(failures, moreFailures...)
}

// AttachedAnywhere is [Host.Sessions] whatever --via says.
func (h *Host) AttachedAnywhere(ctx context.Context) ([]Attachment, error) {
	attachments, err := h.kernelSessions()
	if h.resident == nil {
		return attachments, err
	}
	ours, failure := h.resident.Attached(ctx)
	return append(attachments, ours...), errors.Join(err, failure)
}

// Attached is [Host.Sessions] with the reconnects counted.
func (h *Host) Attached(ctx context.Context) ([]Attachment, error) {
	attachments, err := h.Sessions(ctx)
	h.CountReconnects(attachments)
	return attachments, err
}

// CountReconnects fills them in for the kernel's sessions. That reads its whole log.
func (h *Host) CountReconnects(attachments []Attachment) {
	reconnects := sync.OnceValue(h.driver.Reconnects)
	for i, a := range attachments {
		if a.Frontend == Kernel {
			attachments[i].Reconnects = reconnects()[a.Path]
		}
	}
}

// Sessions returns the sessions that outlive a command, whoever made them, on the local ports that --via allows.
// One data path's failure does not hide the other's sessions.
func (h *Host) Sessions(ctx context.Context) ([]Attachment, error) {
	attachments, err := h.kernelSessions()
	attachments = filter(attachments, func(a Attachment) bool { return h.ports.Allows(localport.ID(a.kernel.Port)) })
	if h.resident == nil || h.ports.Via().IsPort() {
		return attachments, err
	}
	ours, failure := h.resident.Attached(ctx)
	ours = slices.DeleteFunc(ours, func(a Attachment) bool {
		return h.ports.Via().Addr.IsValid() && !slices.ContainsFunc(a.Paths, func(p Path) bool { return p.Local == h.ports.Via().Addr })
	})
	return append(attachments, ours...), errors.Join(err, failure)
}
