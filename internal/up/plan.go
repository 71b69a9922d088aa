package up

import (
	"context"
	"errors"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/health"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/volume"
)

// parallelPlans is our choice: how many targets are discovered at once.
const parallelPlans = 64

// Plan returns what Up would do if every login worked, and changes nothing.
// It sends the queries of discovery and of a diagnosis.
func (rc *Reconciler) Plan(ctx context.Context) (steps []Step, err error) {
	err = rc.look(ctx, func(s *survey) error {
		if err := s.unanswered(); err != nil {
			return err
		}
		s.dry = true
		s.host.Kernel.CountReconnects(s.sessions)
		targets := rc.targets(s.host.Ports.HasFabric())
		steps = s.prepare(ctx, targets)
		named, old := s.named(ctx), s.withOldIdentity()
		planned := fanout.Map(parallelPlans, targets, func(t *target) []Step {
			return s.planTarget(ctx, t, named[t.Name], old)
		})
		steps = slices.Concat(steps, slices.Concat(planned...), s.planMounts(ctx, named), rc.rootSteps())
		s.planVerdict(ctx, steps)
		return nil
	})
	return explainInterruption(ctx, steps, err)
}

func (s *survey) planMounts(ctx context.Context, named map[string][]backend.Attachment) (steps []Step) {
	mounts := s.mounts()
	for _, m := range mounts {
		s.mountIfPossible(ctx, m, parentOf(m, mounts), func() (volume.Volume, error) { return s.find(ctx, m, named) })
		switch {
		case m.Action != "":
		case s.stateOf(m.Name) == pathless: // a login gives its map the paths
			m.keep(s.table.At(m.Name))
		case s.obstacle(m) != nil:
			m.set(Fail, s.obstacle(m))
		default: // its disk may come with a login
			m.set(Mount, nil)
		}
		steps = append(steps, m.Step)
	}
	return steps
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
	s.predict(ctx, t, sessions)
	return t.report(true)
}

func (s *survey) planFabric(ctx context.Context, fabric *target) (steps []Step) {
	found, failures := s.host.Resolver.Scan(ctx)
	o := s.options(fabric.entry, "")
	for _, t := range found {
		if slices.Contains(o.Except, t.Controller.GUID) {
			continue
		}
		step := Step{
			Name: fabricName, Action: LogIn, Source: s.host.Kernel.AddTargetLine(t) + " from " + t.Port,
			Optional: fabric.Optional,
		}
		step.Sessions = slices.DeleteFunc(slices.Clone(s.sessions), func(a backend.Attachment) bool {
			return !isOf(a, t) || a.Address != t.Addr.GID.String()
		})
		err := o.Admits(t)
		if drain, drained := s.host.Drains.Covers(t.Port, t.Addr.GID.String()); drained && err == nil {
			err = drain.Skip(t.Port, t.Addr.GID.String())
		}
		if err != nil {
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
	if len(steps) == 0 {
		return []Step{{Name: fabricName, Action: Skip, Optional: fabric.Optional}}
	}
	return steps
}

// planVerdict gives the steps those findings of a diagnosis that the plan would not mend.
func (s *survey) planVerdict(ctx context.Context, steps []Step) {
	in := s.gather(probing(ctx, steps), checked)
	in.Sessions = s.asPlanned(in.Sessions)
	if s.ForgetLost {
		for i, t := range in.Targets {
			in.Targets[i].Missing = slices.DeleteFunc(t.Missing, func(p health.MissingPath) bool {
				return p.Key != "" && !s.isDrained(ends{p.LocalPort, p.TargetPort})
			})
		}
	}
	changes := func(name string, action Action) bool {
		return slices.ContainsFunc(steps, func(s Step) bool { return s.Name == name && s.Action == action })
	}
	s.judge(steps, health.Diagnose(in), func(step Step, f health.Finding) bool {
		switch {
		case step.IsMount && step.Action == Keep:
			return f.Cause == health.CauseMountNoPath && (f.Target == "" || changes(f.Target, LogIn))
		case step.IsMount:
			return true
		case f.Cause == health.CauseTooFewPaths && step.Action == LogIn:
			return true // predict has counted them
		case f.Cause == health.CauseDaemonStopped:
			return true
		case f.Cause == health.CauseExportGone:
			return changes(step.Name, Restore)
		case f.Cause == health.CauseLUNRetired: // a login that names a LUN brings it back
			return slices.ContainsFunc(s.Desired.Targets, func(e config.Entry) bool {
				return e.Name == step.Name && len(lunsOf(e)) > 0
			})
		case changes(step.Name, Attach) && f.Cause == health.CauseNoDisk:
			return true
		}
		return changes(step.Name, LogIn) && slices.Contains(mendedByLogin, f.Cause)
	})
}

// mendedByLogin is the causes that a login to a new path mends.
var mendedByLogin = []health.Cause{
	health.CauseNoAdapter, health.CauseNotAttached, health.CauseNoPath, health.CausePathLost, health.CauseNoActivePath,
}

// asPlanned returns sessions without those that the plan logs out, and without the LUNs that it retires.
func (s *survey) asPlanned(sessions []backend.Attachment) (left []backend.Attachment) {
	for _, a := range sessions {
		i := slices.IndexFunc(s.sessions, func(b backend.Attachment) bool { return b.Name == a.Name })
		if i < 0 {
			continue
		}
		a.Disks = slices.DeleteFunc(slices.Clone(a.Disks), func(d backend.Disk) bool {
			return len(disksAt(s.sessions[i:i+1], d.Number)) == 0
		})
		left = append(left, a)
	}
	return left
}
