package target

import (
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

// attentions is the set of conditions that are pending on one LUN of one channel.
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

// raise makes the channel's next command on disk end with a unit attention.
func (ch *Channel) raise(disk *Disk, a attention) {
	for n, d := range ch.disks {
		if d == disk {
			ch.attentions[n].raise(a)
		}
	}
}
