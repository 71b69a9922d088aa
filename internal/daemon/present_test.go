package daemon

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// countingFrontend fails the export of one disk.
type countingFrontend struct {
	begun, finished []*disk
	mostPending     int
	failing         *disk
}

func (f *countingFrontend) export(_ context.Context, _ *managedSession, d *disk, _ presentation) pendingExport {
	f.begun = append(f.begun, d)
	f.mostPending = max(f.mostPending, len(f.begun)-len(f.finished))
	return func() (export, error) {
		f.finished = append(f.finished, d)
		if d == f.failing {
			return nil, errGone
		}
		return deviceExport{}, nil
	}
}

func TestExportsOverlapAndKeepTheirOrder(t *testing.T) {
	disks := make([]*disk, 2*parallelExports+1)
	for i := range disks {
		disks[i] = new(disk)
	}
	f := &countingFrontend{failing: disks[1]}
	m := &managedSession{frontend: f}

	results := m.present(t.Context(), disks, presentation{})

	check.Equal(t, f.mostPending, parallelExports)
	check.That(t, slices.Equal(f.begun, disks) && slices.Equal(f.finished, disks), "the order has changed")
	for i, d := range disks {
		check.Equal(t, errors.Is(results[i], errGone), d == f.failing)
		check.Equal(t, d.export == nil, d == f.failing)
	}
}
