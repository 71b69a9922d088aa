package daemon

import (
	"cmp"
	"errors"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user"
	"github.com/srpinit/srpinit/internal/frontend/nbd"
	"github.com/srpinit/srpinit/internal/lunstat"
)

// disk is one LUN of a session.
type disk struct {
	lun *user.Disk
	// nbdExport is the LUN as an NBD server takes it. Every frontend has its size and mode there.
	nbdExport *nbd.Export
	// formerWWID is the first release's name for the disk, if it has another now.
	formerWWID string

	// The session's lock guards these.
	export    export            // nil until the frontend presents the disk
	inherited bool              // a predecessor has served it
	condition lunstat.Condition // as of the last check
	logged    backend.Fault     // the last that the log has had
}

func (d *disk) number() uint64 { return d.lun.Info().Number }

// describeLocked describes a disk that has an export, without its counters.
func (d *disk) describeLocked() backend.Disk {
	described := d.lun.Summary()
	described.OtherWWID = cmp.Or(d.formerWWID, described.OtherWWID) // after a takeover, no path may have told it yet
	described.Size, described.ReadOnly = d.nbdExport.Len(), !d.nbdExport.Writable()
	described.Paths, described.Access = d.lun.Conditions()
	described.Fault, described.Problem = d.faultLocked()
	if err := d.export.describe(&described); err != nil && !described.Fault.Lost() {
		described.Fault, described.Problem = backend.FaultExport, err.Error()
	}
	return described
}

// faultLocked returns the worst that is known to be wrong with the LUN, and its text.
func (d *disk) faultLocked() (backend.Fault, string) {
	changed, unfenced := d.lun.Err(), d.lun.WriteErr()
	switch {
	case d.condition.Gone:
		return backend.FaultGone, "the target no longer has it"
	case errors.Is(changed, lunstat.ErrShrunk):
		return backend.FaultShrunk, changed.Error()
	case changed != nil:
		return backend.FaultChanged, changed.Error()
	case d.condition.Refusal != nil:
		return backend.FaultRefusing, d.condition.Refusal.Error()
	case d.condition.Barred == lunstat.BarredAll:
		return backend.FaultReserved, "another host has reserved it"
	case unfenced != nil:
		return backend.FaultUnfenced, backend.UnfencedProblem(unfenced)
	case d.condition.Barred == lunstat.BarredWrites && d.nbdExport.Writable():
		return backend.FaultReserved, "another host has reserved it for writing"
	case d.condition.WriteLost != nil:
		return backend.FaultWriteLost, d.condition.WriteLost.Error()
	}
	return "", ""
}
