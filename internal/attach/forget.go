package attach

import (
	"context"
	"errors"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
)

// Forget gives up those of some names that are addresses which sessions await, and returns them.
// It leaves a name alone if that also is the address of a path.
func (h *Host) Forget(ctx context.Context, names []string) (forgotten []string, err error) {
	all, _ := h.Attached(ctx) // the caller has reported that failure
	for _, name := range names {
		isPath := slices.ContainsFunc(all, func(a backend.Attachment) bool {
			return a.Address == name || slices.ContainsFunc(a.Paths, func(p backend.Path) bool { return p.Address == name })
		})
		for _, a := range all {
			if isPath || !slices.Contains(a.Awaited, name) {
				continue
			}
			if failure := h.Daemon.Forget(ctx, a.Name, name); failure != nil {
				err = errors.Join(err, failure)
			} else if !slices.Contains(forgotten, name) {
				forgotten = append(forgotten, name)
			}
		}
	}
	return forgotten, err
}
