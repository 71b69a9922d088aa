package up

import (
	"context"
	"errors"
	"slices"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/volume"
)

// Plan returns what Up would do, and changes nothing. It sends only the queries of a scan, and those only for rules.
func (m *Machine) Plan(ctx context.Context) (steps []Step, err error) {
	err = m.look(ctx, func(s *survey) error {
		s.dry = true
		steps = s.prune(ctx)
		named := s.named(ctx)
		for _, t := range m.targets(s.host.HasFabric()) {
			if t.Name == fabricName {
				steps = append(steps, s.planFabric(ctx, t)...)
				continue
			}
			if t.Action, t.Sessions = LogIn, named[t.Name]; len(t.Sessions) > 0 {
				t.Action, t.Devices = Keep, devicesOf(t.Sessions)
			}
			steps = append(steps, t.Step)
		}
		mounts := m.mounts()
		for _, m := range mounts {
			s.bring(ctx, m, parentOf(m, mounts), func() (volume.Volume, error) { return volume.Find(m.entry.Source, s.disks(named)) })
			if m.Action == "" && s.obstacle(m) != nil {
				m.set(Fail, attach.Fail(attach.InUse, s.obstacle(m), "Unmount that first."))
			} else if m.Action == "" { // its disk may come with a login
				m.set(Mount, nil)
			}
			steps = append(steps, m.Step)
		}
		return nil
	})
	return steps, err
}

func (s *survey) planFabric(ctx context.Context, fabric *target) (steps []Step) {
	found, failures := s.host.Scan(ctx)
	o := s.options(fabric.entry, "")
	for _, t := range found {
		if slices.Contains(o.Except, t.Controller.GUID) {
			continue
		}
		step := Step{Name: fabricName, Action: LogIn, Source: s.host.AddTargetLine(t) + " from " + t.Port}
		step.Sessions = slices.DeleteFunc(slices.Clone(s.sessions), func(a attach.Attachment) bool {
			return a.Port != t.Port || a.IOCGUID != t.Controller.GUID || a.IDExt != t.Service.IDExt || a.Address != t.Addr.GID.String()
		})
		if err := o.Admits(t); err != nil {
			step.Action, step.Errs, step.Sessions = Skip, []error{err}, nil
		} else if len(step.Sessions) > 0 {
			step.Action, step.Devices = Keep, devicesOf(step.Sessions)
		}
		steps = append(steps, step)
	}
	if len(failures) > 0 {
		steps = append(steps, Step{Name: fabricName, Action: Fail, Optional: fabric.Optional || len(found) > 0, Errs: []error{errors.Join(failures...)}})
	}
	return steps
}
