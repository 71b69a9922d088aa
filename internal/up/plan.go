package up

import (
	"context"
	"errors"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/doctor/identity"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/volume"
)

// Plan returns what Up would do, and changes nothing. It sends only the queries of discovery, and those only for rules.
func (rc *Reconciler) Plan(ctx context.Context) (steps []Step, err error) {
	err = rc.look(ctx, func(s *survey) error {
		if err := s.unanswered(); err != nil {
			return err
		}
		s.dry = true
		s.host.Kernel.CountReconnects(s.sessions)
		steps = s.prune(ctx, true)
		named, old := s.named(ctx), s.withOldIdentity()
		targets := rc.targets(s.host.Ports.HasFabric())
		planned := fanout.Map(parallelPlans, targets, func(t *target) []Step {
			return s.planTarget(ctx, t, named[t.Name], old)
		})
		steps = append(steps, slices.Concat(planned...)...)
		mounts := rc.mounts()
		for _, m := range mounts {
			s.mountIfPossible(ctx, m, parentOf(m, mounts), func() (volume.Volume, error) { return s.find(m, named) })
			if m.Action == "" && s.obstacle(m) != nil {
				m.set(Fail, s.obstacle(m))
			} else if m.Action == "" { // its disk may come with a login
				m.set(Mount, nil)
			}
			steps = append(steps, m.Step)
		}
		steps = append(steps, rc.rootSteps()...)
		return nil
	})
	return steps, err
}

// planTarget returns the steps of a target that has these sessions. old is those of an earlier identity.
func (s *survey) planTarget(ctx context.Context, t *target, sessions, old []backend.Attachment) []Step {
	if err := s.checkIdentity(ctx, t, old); err != nil {
		t.Action, t.Errs = Fail, []error{err}
		return []Step{t.step()}
	}
	if t.Name == fabricName {
		return s.planFabric(ctx, t)
	}
	t.skipped = s.denials(ctx, t.entry)
	switch {
	case len(t.skipped) > 0:
		t.Action = Skip
	case len(sessions) > 0:
		t.Action, t.Sessions, t.Devices = Keep, sessions, devicesOf(sessions)
	default:
		t.Action, t.Sessions = LogIn, sessions
	}
	return []Step{t.step()}
}

// parallelPlans is our choice: how many targets are discovered at once.
const parallelPlans = 64

// denials returns the rules' refusals, if they leave nothing of e.
func (s *survey) denials(ctx context.Context, e config.Entry) []error {
	if !slices.ContainsFunc(s.Desired.Rules, func(r config.Rule) bool { return !r.Allow }) {
		return nil
	}
	allowed, failures := identity.For(ctx, s.host, e.Paths, s.options(e, ""), backend.Frontend(e.Frontend))
	if len(allowed) > 0 || slices.ContainsFunc(failures, notDenied) {
		return nil
	}
	return failures
}

func (s *survey) planFabric(ctx context.Context, fabric *target) (steps []Step) {
	found, failures := s.host.Resolver.Scan(ctx)
	o := s.options(fabric.entry, "")
	for _, t := range found {
		if slices.Contains(o.Except, t.Controller.GUID) {
			continue
		}
		step := Step{Name: fabricName, Action: LogIn, Source: s.host.Kernel.AddTargetLine(t) + " from " + t.Port}
		step.Sessions = slices.DeleteFunc(slices.Clone(s.sessions), func(a backend.Attachment) bool {
			return a.Port != t.Port || a.IOCGUID != t.Controller.GUID || a.IDExt != t.Service.IDExt ||
				a.Address != t.Addr.GID.String()
		})
		if err := o.Admits(t); err != nil {
			step.Action, step.Errs, step.Sessions = Skip, []error{err}, nil
		} else if len(step.Sessions) > 0 {
			step.Action, step.Devices = Keep, devicesOf(step.Sessions)
		}
		steps = append(steps, step)
	}
	if len(failures) > 0 {
		steps = append(steps, Step{
			Name: fabricName, Action: Fail, Optional: fabric.Optional || len(found) > 0,
			Errs: []error{errors.Join(failures...)},
		})
	}
	return steps
}
