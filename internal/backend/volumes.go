package backend

import (
	"fmt"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/volume"
)

// Volumes returns those disks of the attachments that have block devices, on the machine whose sys and dev are in root.
func Volumes(root string, attachments ...Attachment) (disks []volume.Disk) {
	for _, a := range attachments {
		for _, d := range a.Disks {
			if d.Device == "" {
				continue
			}
			disks = append(disks, volume.Disk{
				Device: blockdev.Device{Root: root, Path: d.Device},
				WWID:   d.WWID, OtherWWID: d.OtherWWID, LUN: d.Number, Size: d.Size, BlockSize: d.BlockSize,
				Controller: fmt.Sprint(a.IOCGUID, a.IDExt), Kernel: a.Frontend == Kernel, Standby: d.Standby,
				ReadOnly: d.ReadOnly, Down: !a.Reaches(d) || d.Problem != "", Lost: d.Problem != "",
			})
		}
	}
	return disks
}
