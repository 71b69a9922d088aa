package client

import (
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestADeviceThatAProcessHasOpenStays(t *testing.T) {
	const device = "/dev/nbd0"
	gone := api.Disk{Device: device, Fault: string(backend.FaultGone), Problem: "the target no longer has it"}
	answer := listing(t, api.Attachment{Frontend: "nbd", Disks: []api.Disk{gone}})
	a := backend.Attachment{Name: "srp0"}
	for name, remove := range map[string]func(*Backend) error{
		"prune": func(b *Backend) error { //nolint:unparam // the table needs this signature
			var tended map[diskName]tendedDisk
			for range goneRounds {
				tended = b.tendOnce(t.Context(), tended)
			}
			return nil
		},
		"retire": func(b *Backend) error {
			_, err := b.Retire(t.Context(), a, []uint64{0}, false)
			return err
		},
		"limit": func(b *Backend) error {
			_, err := b.Limit(t.Context(), a, []uint64{1})
			return err
		},
		"rescan": func(b *Backend) error {
			_, err := b.Rescan(t.Context(), a)
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			var removed atomic.Bool
			c := fakeDaemon(t, func(r api.Request) string {
				if slices.Contains(r.Unused, device) {
					removed.Store(true)
				}
				return answer
			})
			check.NoError(t, c.Dir.Create())
			check.NoError(t, os.WriteFile(c.Dir.RecordFile("srp0"), nil, 0o600))
			root := t.TempDir()
			fd := filepath.Join(root, "proc/99999999/fd/3")
			check.NoError(t, os.MkdirAll(filepath.Dir(fd), 0o755))
			check.NoError(t, os.Symlink(device, fd))
			b := NewBackend(c, ibsrp.Driver{Root: root}, zerolog.Nop())

			err := remove(b)
			check.Equal(t, removed.Load(), false)
			if name != "prune" {
				check.ErrorHas(t, err, "is open in")
			}
			check.NoError(t, os.Remove(fd))
			check.NoError(t, remove(b))
			check.Equal(t, removed.Load(), true)
		})
	}
}
