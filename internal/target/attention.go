package target

import (
	"sync"
	"sync/atomic"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// attention is a unit attention condition. Those that are pending are reported in this order.
type attention uint8

const (
	attentionReset attention = iota
	attentionAccessChanged
	attentionReservationPreempted
	attentionReservationReleased
	attentionRegistrationPreempted
)

var attentionCodes = [...]scsi.SenseCode{
	attentionReset:                 scsi.PowerOnReset,
	attentionAccessChanged:         scsi.AccessStateChanged,
	attentionReservationPreempted:  scsi.ReservationsPreempted,
	attentionReservationReleased:   scsi.ReservationsReleased,
	attentionRegistrationPreempted: scsi.RegistrationsPreempted,
}

// attentions is the set of conditions that are pending on one LUN of one channel or, with LIO, of one nexus.
type attentions struct{ bits atomic.Uint32 }

func (p *attentions) raise(a attention) { p.bits.Or(1 << a) }

// take clears the first pending condition and returns its sense data. It returns nil if there is none.
func (p *attentions) take() *scsi.Sense {
	if p.bits.Load() == 0 {
		return nil
	}
	for a, code := range attentionCodes {
		bit := uint32(1) << a
		before := p.bits.And(^bit)
		if before&bit != 0 {
			return &scsi.Sense{Key: scsi.UnitAttention, Code: code}
		}
	}
	return nil
}

// keptAttentions is the conditions that a disk keeps for each nexus that has ever logged in to it through LIO.
type keptAttentions struct {
	mu      sync.Mutex
	byNexus map[nexus]*attentions
}

// newAttentions returns the set from which a new channel takes the disk's unit attentions.
func (d *Disk) newAttentions(ch *Channel) *attentions {
	pending := new(attentions)
	if ch.emulation() == SCST {
		pending.raise(attentionReset)
	}
	if ch.emulation() != LIO {
		return pending
	}
	d.kept.mu.Lock()
	defer d.kept.mu.Unlock()
	if kept := d.kept.byNexus[ch.nexus()]; kept != nil {
		return kept
	}
	if d.kept.byNexus == nil {
		d.kept.byNexus = make(map[nexus]*attentions)
	}
	d.kept.byNexus[ch.nexus()] = pending
	return pending
}

// listener is someone who can be given a unit attention.
type listener struct {
	nexus     nexus
	emulation Emulation
	pending   *attentions
	// channel is nil with LIO.
	channel *Channel
}

func (d *Disk) listeners() (all []listener) {
	for _, ch := range d.users.list() {
		for n, disk := range ch.disks {
			if disk == d && ch.emulation() != LIO {
				all = append(all, listener{ch.nexus(), ch.emulation(), ch.attentions[n], ch})
			}
		}
	}
	d.kept.mu.Lock()
	defer d.kept.mu.Unlock()
	for n, pending := range d.kept.byNexus {
		all = append(all, listener{nexus: n, emulation: LIO, pending: pending})
	}
	return all
}
