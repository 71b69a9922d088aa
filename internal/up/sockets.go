package up

import (
	"os"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
)

// deletedSockets returns the sockets of sessions that no client can open, and that a login makes again.
func deletedSockets(sessions []backend.Attachment) (sockets []string) {
	for _, a := range sessions {
		lost := slices.ContainsFunc(a.Disks, func(d backend.Disk) bool { return d.Fault == backend.FaultExport })
		if a.Frontend == backend.Socket && len(a.Disks) > 0 && (lost || !exists(a.Socket)) { // it goes with the last disk
			sockets = append(sockets, a.Socket)
		}
	}
	return sockets
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// socketSteps returns a step for each deleted socket that t's login makes again.
func (t *target) socketSteps() (steps []Step) {
	for _, socket := range devicesOf(t.Sessions) {
		if slices.Contains(t.deletedSockets, socket) {
			steps = append(steps, Step{
				Name: t.Name, Action: Restore, Source: "socket", Devices: []string{socket}, Optional: t.Optional, aside: true,
			})
		}
	}
	return steps
}
