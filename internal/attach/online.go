package attach

import (
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/devmapper"
	"github.com/srpinit/srpinit/internal/linux/lvm"
	"github.com/srpinit/srpinit/internal/linux/multipath"
)

// lvmNotes is what LVM has noted as online on some disks. It must be read while they have their device numbers.
type lvmNotes []lvmNote

type lvmNote struct {
	disk string
	// mapped is the disk's multipath map, if it has one.
	mapped blockdev.Device
	online lvm.Online
}

func (h *Host) lvmNotesOn(sessions []backend.Attachment) (notes lvmNotes) {
	for _, d := range backend.Volumes(h.Driver.Root, sessions...) {
		note := lvmNote{disk: d.Path, online: lvm.OnlineOn(d.Stack())}
		if m, mapped := multipath.MapOn(d.Device); mapped {
			note.mapped = m.Device
		}
		notes = append(notes, note)
	}
	return notes
}

// forget removes the notes of the disks that have gone, unless their map has outlived them.
func (notes lvmNotes) forget(removed []string) {
	for _, note := range notes {
		if slices.Contains(removed, note.disk) && (note.mapped.Path == "" || devmapper.Gone(note.mapped)) {
			note.online.Forget()
		}
	}
}
