package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
)

// retireResult has the sessions as they are without the retired LUNs.
type retireResult struct {
	sessionsResult
	Retired []retiredJSON `json:"retired"`
}

// retiredJSON is a LUN that one session no longer has.
type retiredJSON struct {
	LUN    uint64 `json:"lun"`
	WWID   string `json:"wwid"`
	Path   string `json:"path"`
	Device string `json:"device,omitempty"`
	Export string `json:"export,omitempty"`
}

func (r retireResult) writeText(w io.Writer) {
	for _, d := range r.Retired {
		fmt.Fprintf(w, "Retired LUN %d (%s) of path %s, which was %s.\n", d.LUN, cmp.Or(d.WWID, "no WWID"), d.Path,
			cmp.Or(d.Device, "export "+d.Export))
	}
	if len(r.Retired) == 0 && len(r.Failures) == 0 {
		fmt.Fprintln(w, "Retired. The disk had been removed already.")
	}
}

// retire removes some LUNs of the sessions that args name, and leaves the sessions.
func (a *app) retire(ctx context.Context, host *attach.Host, args []string, f logoutFlags) error {
	host.Kernel.AwaitLogins(ctx)
	chosen, failures, err := a.choose(ctx, host, args, f.Options)
	if err != nil {
		return err
	}
	before, _ := host.AttachedAnywhere(ctx) // a LUN goes from all its paths; choose has reported a failure
	var after []backend.Attachment
	if len(chosen) > 0 {
		var refused []error
		after, refused = host.RetireKnown(ctx, chosen, before, f.LUNs, f.force)
		failures = slices.Concat(refused, failures)
	}
	a.report(failures...)
	result := retireResult{describeSessions(after, failures), retiredDisks(before, after, f.LUNs)}
	return a.conclude(result, len(failures) == 0, failures)
}

// retiredDisks returns the disks at some LUNs that sessions have lost.
func retiredDisks(before, after []backend.Attachment, luns []uint64) []retiredJSON {
	retired := []retiredJSON{}
	for _, old := range before {
		i := slices.IndexFunc(after, func(s backend.Attachment) bool { return s.Name == old.Name })
		if i < 0 {
			continue
		}
		for _, d := range old.Disks {
			kept := slices.ContainsFunc(after[i].Disks, func(now backend.Disk) bool { return now.Number == d.Number })
			if !kept && slices.Contains(luns, d.Number) {
				retired = append(retired, retiredJSON{d.Number, d.WWID, old.Name, d.Device, d.Export})
			}
		}
	}
	return retired
}
