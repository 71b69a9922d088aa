package kernel

import (
	"cmp"
	"fmt"
	"sync"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/support/bytesize"
)

// accessStates has the ALUA states by their names in sysfs.
var accessStates = map[string]backend.Access{
	"active/optimized": backend.AccessOptimized, "active/non-optimized": backend.AccessNonOptimized,
	"standby": backend.AccessStandby, "unavailable": backend.AccessUnavailable,
	"transitioning": backend.AccessTransitioning, "offline": backend.AccessOffline,
}

// CountReconnects is the part of [Backend.AddFacts] that fills Reconnects in.
func (b *Backend) CountReconnects(attachments []backend.Attachment) {
	history := sync.OnceValue(b.driver.History)
	for i, a := range attachments {
		if a.Frontend == backend.Kernel {
			attachments[i].Reconnects = history().Sessions[a.Name].Reconnects
		}
	}
}

// AddFacts gives the kernel's sessions their timers, counters and history, and the faults that sysfs shows.
// It sends nothing, but reads the kernel's whole log.
func (b *Backend) AddFacts(attachments []backend.Attachment) {
	history := sync.OnceValue(b.driver.History)
	for i, a := range attachments {
		if a.Frontend == backend.Kernel {
			attachments[i] = b.withFacts(a, history())
		}
	}
}

func (b *Backend) withFacts(a backend.Attachment, history ibsrp.History) backend.Attachment {
	s, events := SessionOf(a), history.Sessions[a.Name]
	a.Reconnects = events.Reconnects
	if timers, err := b.driver.Timers(s); err == nil {
		a.Timers = []backend.Timer{
			timer("reconnect_delay", timers.ReconnectDelay),
			timer("fast_io_fail_tmo", timers.FastIOFail),
			timer("dev_loss_tmo", timers.DevLoss),
		}
	}
	if a.State != backend.Running {
		a.DownSince = b.driver.NotedDown(s)
	}
	if s.Lost() {
		a.Reason = b.whyLost(s, events)
		if lost := b.driver.LostAt(s, events); a.DownSince.IsZero() || lost.Before(a.DownSince) {
			a.DownSince = lost
		}
	}
	disks, _ := b.driver.Disks(s)
	a.Disks = nil
	for _, d := range disks {
		disk := b.describeDisk(s, d)
		disk.Fault, disk.Problem = b.faultOf(s, d, nil)
		if disk.Fault == backend.FaultGone {
			_, disk.Size = b.driver.Expected(s, d)
		}
		c := b.driver.Counters(s, d)
		disk.IO = []backend.IO{{
			Reads: c.Reads, Writes: c.Writes, ReadBytes: c.ReadBytes, WriteBytes: c.WriteBytes,
			ReadTime: c.ReadTime, WriteTime: c.WriteTime, Errors: c.Timeouts + history.Errors[d.Device],
		}}
		a.Disks = append(a.Disks, disk)
	}
	return a
}

func (b *Backend) whyLost(s ibsrp.Session, events ibsrp.Events) string {
	if b.driver.PortIsDown(s.Port) {
		return fmt.Sprintf("the local port %v is not active", s.Port)
	}
	return events.WhyLost(s)
}

func timer(name string, seconds config.Timer) backend.Timer {
	return backend.Timer{Name: name, Length: time.Duration(seconds) * time.Second}
}

// offlineProblem is that of a disk with [backend.FaultOffline].
const offlineProblem = "the kernel has taken it offline after errors"

// describeDisk gives a disk the size that can be used, which is that of its map until the map has grown too.
func (b *Backend) describeDisk(s ibsrp.Session, d ibsrp.Disk) backend.Disk {
	disk := backend.Disk{Info: d.Info, Device: d.Device, Standby: d.Standby, Access: accessStates[d.Access]}
	if size := b.driver.MapSize(d); size > 0 {
		disk.Size = min(disk.Size, size)
	}
	if d.Offline && !s.Lost() { // a reconnect brings it back
		disk.Fault, disk.Problem = backend.FaultOffline, offlineProblem
	}
	return disk
}

// faultOf judges a disk by what the target has said of it, or by sysfs alone if found is nil.
func (b *Backend) faultOf(s ibsrp.Session, d ibsrp.Disk, found *ibsrp.Finding) (backend.Fault, string) {
	if found == nil {
		// The kernel gives a disk no size if the target has refused to tell it.
		found = &ibsrp.Finding{Size: d.Size, Gone: d.Size == 0 && !d.Standby && !s.Lost()}
	}
	wwid, size := b.driver.Expected(s, d)
	switch {
	case d.Offline && !s.Lost():
		return backend.FaultOffline, offlineProblem
	case found.Gone:
		return backend.FaultGone, "the target no longer has the LUN"
	case found.Swapped || wwid != "" && d.WWID != "" && wwid != d.WWID:
		return backend.FaultChanged, "the target has another disk behind the LUN"
	case found.Refusal.Key != 0 && !ibsrp.IsStandby(cmp.Or(found.Access, d.Access)):
		return backend.FaultRefusing, fmt.Sprintf("the target answers %v, %v", found.Refusal.Key, found.Refusal.Code)
	case found.Size > 0 && found.Size < size:
		return backend.FaultShrunk,
			fmt.Sprintf("the target gives it %s instead of %s", bytesize.Format(found.Size), bytesize.Format(size))
	case found.Excluded && found.Key != 0:
		return backend.FaultReserved, fmt.Sprintf("the reservation with the key %#x excludes this path", uint64(found.Key))
	case found.Excluded:
		return backend.FaultReserved, "a reservation excludes this path"
	}
	return "", ""
}

// findingOf returns nil for a disk that has not answered.
func findingOf(survey ibsrp.Survey, lun uint64) *ibsrp.Finding {
	if found, ok := survey.Findings[lun]; ok {
		return &found
	}
	return nil
}
