package disk

import (
	"context"
	"fmt"

	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Survey returns the numbers of the disks, and of the other logical units. Unlike [Scan] it sends
// only REPORT LUNS and INQUIRY. Those clear no unit attention, except the one that reports a changed list of LUNs.
// The first REPORT LUNS offers a buffer of size bytes, all of which Linux's target fills.
func Survey(ctx context.Context, n *nexus.Nexus, size int) (disks, others []uint64, err error) {
	addrs, err := reportLUNs(ctx, n, min(max(size/8-1, 1), maxLUNs))
	if err != nil {
		return nil, nil, err
	}
	type answer struct {
		number uint64
		scsi.InquiryData
	}
	answers, err := fanout.Collect(parallelScans, addrs, func(addr scsi.LUN) (answer, error) {
		a := answer{number: addr.Number()}
		if err := reportPatiently(ctx, n, addr, scsi.Inquiry(scsi.InquiryLen), a.Parse); err != nil {
			return a, fmt.Errorf("LUN %d: %w", a.number, err)
		}
		return a, nil
	})
	for _, a := range answers {
		if a.Peripheral == scsi.PeripheralDisk {
			disks = append(disks, a.number)
		} else {
			others = append(others, a.number)
		}
	}
	return disks, others, err
}
