package up

import (
	"fmt"
	"os"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/devmapper"
	"github.com/srpinit/srpinit/internal/linux/multipath"
)

// opened fails if a process has one of the disks open, or a loop device is on it. A logout would not notice that.
func (s *survey) opened(disks []backend.Disk) error {
	var devices []string
	for _, d := range disks {
		if d.Device != "" {
			devices = append(devices, d.Device)
		}
	}
	return s.host.Driver.CheckClosed(devices)
}

// keepOpened returns those of sessions that no process has a disk of open, and a failed step for each of the others.
func (s *survey) keepOpened(
	sessions []backend.Attachment, named map[string][]backend.Attachment,
) (closed []backend.Attachment, steps []Step) {
	for _, a := range sessions {
		err := s.opened(a.Disks)
		if err == nil {
			closed = append(closed, a)
			continue
		}
		err = fmt.Errorf("log out of %s: %w", a.Name, err)
		step := Step{Action: Fail, Source: a.Address, Devices: devicesOf([]backend.Attachment{a}), session: a.Name}
		step.Name, _ = s.nameOf(a, named)
		step.Errs = []error{errcode.Wrap(errcode.InUse, err, "Release its disks, and run `srpinit up` again.")}
		steps = append(steps, step)
	}
	return closed, steps
}

// held fails if one of the disks is in use, once this survey's unmounts are done. Idle maps and layers are no use.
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
		opened := mapped && len(device.Uses()) == 0 && os.Geteuid() == 0 && !m.Idle() // only root may ask
		if opened || devmapper.InUse(device, s.unmounted...) {
			return device.Held()
		}
	}
	return nil
}
