package trial

import (
	"context"
	"fmt"
	"math"

	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/session"
)

// Disks fails unless the channel's target port has each of the disks at its LUN, ready for I/O.
func (c *Channel) Disks(ctx context.Context, disks []session.Info) error {
	for _, disk := range disks {
		if err := c.disk(ctx, disk); err != nil {
			return fmt.Errorf("LUN %d: %w", disk.Number, err)
		}
	}
	return nil
}

func (c *Channel) disk(ctx context.Context, disk session.Info) error {
	lun := scsi.NewLUN(disk.Number)
	if _, err := c.ask(ctx, command{lun: lun, cdb: scsi.CDB{byte(scsi.OpTestUnitReady)}}); err != nil {
		return err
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
