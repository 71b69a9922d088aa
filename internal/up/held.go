package up

import (
	"os"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/multipath"
)

// held fails if one of the disks is in use, once this survey's unmounts are done. An idle multipath map is no use.
// It claims no device, and so suits a dry run. It does not see a socket's clients, or another namespace's mounts.
func (s *survey) held(disks []backend.Disk) error {
	for _, d := range disks {
		if d.Device == "" {
			continue
		}
		device := s.block(d.Device)
		m, mapped := multipath.MapOn(device)
		if mapped {
			device = m.Device
		}
		uses := device.Uses()
		opened := mapped && len(uses) == 0 && os.Geteuid() == 0 && !m.Idle() // only root may ask
		stays := func(use blockdev.Use) bool { return !slices.Contains(s.unmounted, use.Device.Path) }
		if opened || slices.ContainsFunc(uses, stays) {
			return device.Held()
		}
	}
	return nil
}
