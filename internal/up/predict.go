package up

import (
	"context"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/errcode"
)

// prediction is what a login to a target would find.
type prediction struct {
	// reused is the sessions that it would use again, and fresh counts the paths that it would add.
	reused   []backend.Attachment
	fresh    int
	failures []error
}

// predict gives t the state that an attempt would, if every path that discovery shows took its login.
func (s *survey) predict(ctx context.Context, t *target, sessions []backend.Attachment) {
	hasDenials := slices.ContainsFunc(s.Desired.Rules, func(r config.Rule) bool { return !r.Allow })
	if len(sessions) == 0 && !hasDenials && t.entry.MinPaths == 0 && len(s.drainedPorts()) == 0 {
		t.Action = LogIn
		return
	}
	var p prediction
	o, how := s.options(t.entry, ""), s.AttachOptions(t.entry)
	byKernel, byUser := s.host.Divide(ctx, t.entry.Paths, how.Frontend)
	if len(byKernel) > 0 {
		rounds, failures := s.host.Kernel.Predict(ctx, byKernel, o)
		p.failures = failures
		for _, path := range slices.Concat(rounds...) {
			p.addKernelPath(path, s.sessions, how)
		}
	}
	if len(byUser) > 0 {
		o.PreferUDP = how.Frontend.IsAuto()
		nexuses, failures := s.host.PlanUser(ctx, byUser, o)
		p.failures = append(p.failures, failures...)
		for _, n := range nexuses {
			s.addNexus(&p, n, how)
		}
	}
	t.notePrediction(p, sessions)
}

func (p *prediction) addKernelPath(path *kernel.Path, sessions []backend.Attachment, how backend.AttachOptions) {
	r := path.Requests[0]
	initiator, _, _ := r.Identity.PortIDs(r.Target) // the login reports a bad class
	rivals := slices.DeleteFunc(slices.Clone(sessions), func(a backend.Attachment) bool {
		return a.Frontend != backend.Kernel || !kernel.SessionOf(a).IsRival(r)
	})
	own := slices.IndexFunc(rivals, func(a backend.Attachment) bool { return kernel.SessionOf(a).Serves(r) })
	taken := slices.IndexFunc(rivals, func(a backend.Attachment) bool { return a.Initiator == initiator.String() })
	switch {
	case own >= 0:
		p.reuse(rivals[own], how)
	case taken >= 0 && !path.ChoosesExt:
		err := fmt.Errorf("%v: the kernel takes no second path with the IDs of %s", path, rivals[taken].Name)
		p.failures = append(p.failures, errcode.Wrap(errcode.InUse, err, ""))
	default:
		p.fresh++
	}
}

func (s *survey) addNexus(p *prediction, n *backend.Nexus, how backend.AttachOptions) {
	var known []ends
	i := slices.IndexFunc(s.sessions, func(a backend.Attachment) bool { return slices.Contains(a.Keys(), n.Key()) })
	if i >= 0 {
		known = endsOf(s.sessions[i])
		counted := slices.ContainsFunc(p.reused, func(a backend.Attachment) bool { return a.Name == s.sessions[i].Name })
		if !counted && !p.reuse(s.sessions[i], how) {
			return
		}
	}
	for _, path := range n.Paths {
		_, drained := s.host.Drains.Covers(path.LocalPort(), path.Address)
		isKnown := slices.ContainsFunc(known, func(e ends) bool {
			return e.Target == path.Address && (path.Adapter == "" || e.Local == path.Adapter)
		})
		if !drained && !isKnown {
			p.fresh++
		}
	}
}

// reuse notes a session that is already there, and reports whether it presents its disks as the login asks.
func (p *prediction) reuse(a backend.Attachment, how backend.AttachOptions) bool {
	writable := slices.ContainsFunc(a.Disks, func(d backend.Disk) bool { return !d.ReadOnly })
	otherFrontend := how.Frontend != backend.Auto && how.Frontend != a.Frontend
	if otherFrontend || how.Socket != a.Socket || how.ReadOnly && writable {
		err := fmt.Errorf("it is already attached as %s, with another frontend or socket, or for writing", a.Name)
		p.failures = append(p.failures, errcode.Wrap(errcode.InUse, err, "Log "+a.Name+" out first."))
		return false
	}
	p.reused = append(p.reused, a)
	return true
}

// notePrediction is to a prediction as note is to an attempt. sessions is those that t has now.
func (t *target) notePrediction(p prediction, sessions []backend.Attachment) {
	t.skipped = slices.DeleteFunc(slices.Clone(p.failures), func(err error) bool { return !isSkip(err) })
	t.Errs = slices.DeleteFunc(p.failures, isSkip)
	t.Sessions, t.Devices = p.reused, devicesOf(p.reused)
	switch {
	case p.fresh > 0:
		t.Action = LogIn
	case len(p.reused) > 0:
		t.Action = Keep
	case len(t.Errs) == 0:
		t.Action = Skip
	case len(sessions) == 0 && !t.permanent(): // up would wait for it
		t.Action, t.Errs = LogIn, nil
	default:
		t.Action = Fail
	}
	paths := p.fresh
	for _, a := range p.reused {
		paths += len(endsOf(a))
	}
	if p.fresh > 0 && paths < t.entry.MinPaths {
		err := fmt.Errorf("discovery shows %d of the %d paths that the config file asks for", paths, t.entry.MinPaths)
		t.Errs, t.Degraded, t.short = append(t.Errs, err), true, true
	}
}
