package up

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
)

// denialOf returns the rule that denies one of a's paths even to a target that names it.
func denialOf(a backend.Attachment, rules config.Rules) (rule config.Rule, denied bool) {
	for _, s := range servicesOf(a) {
		rule, allowed := rules.Admit(s.target(), true)
		if !allowed {
			return rule, true
		}
	}
	return config.Rule{}, false
}

// takeDownDenied logs out of the sessions that a rule denies, if the file names them or has brought them up.
// It has a step for each of the other denied sessions too, which stay. done is the steps so far.
func (s *survey) takeDownDenied(ctx context.Context, done []Step) (steps []Step) {
	denied := slices.DeleteFunc(slices.Clone(s.sessions), func(a backend.Attachment) bool {
		_, denied := denialOf(a, s.Desired.Rules)
		tried := slices.ContainsFunc(done, func(step Step) bool { return step.session == a.Name })
		return !denied || tried
	})
	if len(denied) == 0 {
		return nil
	}
	named := s.named(ctx)
	var own []backend.Attachment
	for _, a := range denied {
		name, isNamed := s.nameOf(a, named)
		rule, _ := denialOf(a, s.Desired.Rules)
		maker := "another program has made it"
		if a.Ours && (isNamed || s.brought(a)) {
			own = append(own, a)
			continue
		} else if a.Ours {
			maker = "this config file has not brought it up"
		}
		err := fmt.Errorf("the rule at %s denies %s, but %s", rule.Origin, a.Name, maker)
		steps = append(steps, Step{Name: name, Action: Skip, Source: a.Address, Errs: []error{err}})
	}
	_, own, spared := s.spare(nil, own)
	steps = append(steps, spared...)
	s.leaveIdleMaps(ctx, own)
	for _, step := range s.takeDown(ctx, nil, own, named, false) {
		i := slices.IndexFunc(own, func(a backend.Attachment) bool { return a.Name == step.session })
		if step.failed() && i >= 0 {
			step.Errs = []error{s.explainDenied(own[i], step.Errs[0])}
		}
		steps = append(steps, step)
	}
	return steps
}

func (s *survey) brought(a backend.Attachment) bool {
	_, recorded := s.record.Sessions[a.Key()]
	return recorded
}

// explainDenied says why a denied session stays.
func (s *survey) explainDenied(a backend.Attachment, cause error) error {
	rule, _ := denialOf(a, s.Desired.Rules)
	err := fmt.Errorf("the rule at %s denies %s, but it stays: %w", rule.Origin, a.Name, cause)
	if !errors.Is(cause, blockdev.ErrHeld) {
		return err
	}
	next := "Release its disks, and run `srpinit up` again."
	if len(s.mapsOn(a)) > 0 {
		next += " `srpinit logout --drain " + a.Address + "` takes its port out of a map that is in use."
	}
	return errcode.Wrap(errcode.InUse, err, next)
}
