package trial

import (
	"context"
	"fmt"
	"math"

	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/session"
)

// Need is what a target port must do for a disk.
type Need int

const (
	// Offered is to have the disk at its LUN, in a state from which it can take over. Standby is such a state.
	Offered Need = iota
	// Ready is to have it there, ready for I/O.
	Ready
)

// allows reports whether a port may refuse TEST UNIT READY in that way.
func (n Need) allows(refusal *session.CommandError) bool {
	code := scsi.SenseCode(refusal.ASC)<<8 | scsi.SenseCode(refusal.ASCQ)
	return n == Offered && code != scsi.LUNNotSupported && code != scsi.ALUAUnavailable && code != scsi.ALUAOffline
}

// Disks fails unless the channel's target port meets a need for each of the disks.
func (c *Channel) Disks(ctx context.Context, disks []session.Info, need Need) error {
	for _, disk := range disks {
		if err := c.disk(ctx, disk, need); err != nil {
			return fmt.Errorf("LUN %d: %w", disk.Number, err)
		}
	}
	return nil
}

func (c *Channel) disk(ctx context.Context, disk session.Info, need Need) error {
	lun := scsi.NewLUN(disk.Number)
	r, err := c.run(ctx, command{lun: lun, cdb: scsi.CDB{byte(scsi.OpTestUnitReady)}})
	if err != nil {
		return err
	}
	if r.refusal != nil && !need.allows(r.refusal) {
		return r.refusal
	}
	if disk.WWID == "" {
		return nil
	}
	wwid, err := c.wwid(ctx, lun)
	if err == nil && wwid != disk.WWID {
		return fmt.Errorf("it is the disk %q there, not %q", wwid, disk.WWID)
	}
	return err
}

// wwid asks for 255 bytes first, which is the most that old disks accept.
func (c *Channel) wwid(ctx context.Context, lun scsi.LUN) (string, error) {
	identify := func(room int) ([]byte, error) {
		return c.ask(ctx, command{lun: lun, cdb: scsi.InquiryVPD(scsi.PageIdentification, uint16(room)), room: room})
	}
	data, err := identify(math.MaxUint8)
	if n := scsi.VPDLen(data); err == nil && n > len(data) {
		data, err = identify(min(n, math.MaxUint16))
	}
	if err != nil {
		return "", err
	}
	var page scsi.VPD
	if err := page.Parse(data); err != nil {
		return "", err
	}
	return scsi.ParseWWID(page.Body)
}

// ask returns the data of a command that must succeed.
func (c *Channel) ask(ctx context.Context, cmd command) ([]byte, error) {
	r, err := c.run(ctx, cmd)
	if err != nil {
		return nil, err
	}
	if r.refusal != nil {
		return nil, r.refusal
	}
	return r.data, nil
}
