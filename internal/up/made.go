package up

import (
	"path/filepath"

	"github.com/srpinit/srpinit/internal/backend"
)

// RootState is the last element of the name under which an initramfs brings up the sessions of the root.
const RootState = "boot-root.json"

func (r *record) isRoots() bool { return filepath.Base(r.File) == RootState }

// BroughtUp returns a test for the sessions that the desired state of that name has brought up.
// If its record cannot be read, any session may be one of them.
func BroughtUp(runDir, name string) func(backend.Attachment) bool {
	r, err := (&Reconciler{RunDir: runDir, Desired: Desired{Name: name}}).readRecord()
	return func(a backend.Attachment) bool {
		if err != nil {
			return true
		}
		_, made := r.Sessions[a.Key()]
		return made
	}
}
