package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/health"
)

// diagnose returns the health of this machine, and its sessions. It changes nothing.
func (a *app) diagnose(ctx context.Context) (health.Report, []backend.Attachment) {
	report, sessions := a.reconcilerFor(a.cfg, false).Health(ctx)
	if a.broken != nil {
		report = report.WithBrokenConfig(a.broken)
	}
	return report, sessions
}

// narrow returns the part of a report that whats name, or all of it if there are none.
// Each name that means nothing is a failure, unless it may be of a session that cannot be read. Bad usage is err.
func (*app) narrow(
	ctx context.Context, host *attach.Host, report health.Report, sessions []backend.Attachment, whats []string,
) (part health.Report, failures []error, err error) {
	if len(whats) == 0 {
		return report, nil, nil
	}
	var selection health.Selection
	for _, what := range whats {
		what = strings.TrimSpace(what)
		if selection.Add(report, what) {
			continue
		}
		err = selectAsLogout(ctx, host, report, sessions, what, &selection)
		switch code := errcode.Of(err); {
		case err == nil:
		case code == errcode.BadInput:
			return health.Report{}, nil, err
		case code != errcode.NotFound || report.Unreadable == nil:
			failures = append(failures, err)
		}
	}
	return report.Narrow(selection), failures, nil
}

// selectAsLogout selects a name in one of the other spellings that logout takes, such as a link in /dev/disk.
// Where logout would take the whole session of a disk, it takes only that disk.
func selectAsLogout(
	ctx context.Context, host *attach.Host, report health.Report, sessions []backend.Attachment, what string,
	selection *health.Selection,
) error {
	var candidates []backend.Attachment // each session once without disks, and once for each disk
	for _, s := range sessions {
		disks := s.Disks
		s.Disks = nil
		candidates = append(candidates, s)
		for i := range disks {
			s.Disks = disks[i : i+1]
			candidates = append(candidates, s)
		}
	}
	found, err := host.Find(ctx, candidates, what)
	if errors.Is(err, attach.ErrUnknownName) {
		err = fmt.Errorf("no target, disk, mount, session or port has the name %.200q", what)
		return errcode.Wrap(errcode.NotFound, err, "`srpinit status` shows their names.")
	}
	if err != nil {
		return err
	}
	byPath := selection.AddPaths(report, func(p health.Path) bool {
		return slices.ContainsFunc(found, func(s backend.Attachment) bool { return s.Name == p.Session && s.Disks == nil })
	})
	if byPath {
		return nil
	}
	for _, s := range found {
		selection.AddLUN(report, s.Name, s.Disks[0].Number)
	}
	return nil
}
