package up

import (
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/wire"
)

func isDrain(err error) bool { return errcode.SkipOf(err) == errcode.Drained }

// drainedOff reports whether t is required, and has no session because of drains.
func (t *target) drainedOff() bool {
	return t.Action == Skip && !t.Optional && t.Name != fabricName && slices.ContainsFunc(t.skipped, isDrain)
}

// drainSteps returns a step for each of t's paths that is left out because it is drained.
func (t *target) drainSteps() (steps []Step) {
	var texts []string
	for _, err := range t.skipped {
		if isDrain(err) && !slices.Contains(texts, err.Error()) {
			texts = append(texts, err.Error())
			steps = append(steps, Step{Name: t.Name, Action: Skip, Optional: t.Optional, Errs: []error{err}, aside: true})
		}
	}
	if t.Action == Skip && t.Name != fabricName { // its own step says so
		return nil
	}
	return steps
}

func (rc *Reconciler) drainedPorts() (ports []string) {
	for _, d := range resolve.DrainsIn(rc.RunDir).List() {
		ports = append(ports, d.Port)
	}
	return ports
}

func (s *survey) isDrained(e ends) bool {
	_, drained := s.host.Drains.Covers(e.Local, e.Target)
	return drained
}

func staysDrained(port string) string {
	return wire.Line(fmt.Sprintf("port %[1]s is drained, and stays so until `srpinit login %[1]s`", port))
}

// noticeDrains logs the drains that have begun or ended, and then has each target try once.
func (r *run) noticeDrains() {
	before := r.drained
	r.drained = r.drainedPorts()
	if slices.Equal(before, r.drained) {
		return
	}
	for _, port := range r.drained {
		if !slices.Contains(before, port) {
			r.log().Info().Msg(staysDrained(port))
		}
	}
	for _, port := range before {
		if !slices.Contains(r.drained, port) {
			r.log().Info().Msg(wire.Line("the drain of port " + port + " has ended"))
		}
	}
	for _, t := range r.targets {
		t.due, t.known = time.Now(), nil
	}
}
