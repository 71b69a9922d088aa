package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/doctor/probe"
	"github.com/srpinit/srpinit/internal/errcode"
)

// StepName is one of the things that must work for a disk to appear.
type StepName string

// The steps.
const (
	StepModules StepName = "modules"
	StepLink    StepName = "link"
	StepSM      StepName = "SM"
	StepPKey    StepName = "P_Key"
	StepPath    StepName = "path"
	StepMTU     StepName = probe.StepMTU
	StepDM      StepName = "DM"
	StepRules   StepName = "rules"
	StepLogin   StepName = probe.StepLogin
	StepLUNs    StepName = probe.StepLUNs
	// StepDevices, StepMemlock and StepWindows are only for userspace sessions on an adapter.
	StepDevices StepName = "devices"
	StepMemlock StepName = "memlock"
	StepWindows StepName = "windows"
	// StepMultipath is only for the kernel's disks.
	StepMultipath StepName = "multipath"
	// StepHealth is no part of [Run]. It is the diagnosis of package health.
	StepHealth StepName = "health"
)

// Verdict is the outcome of a step.
type Verdict string

// The verdicts.
const (
	Passed Verdict = "ok"
	// Skipped is a step that does not apply, or cannot be tried without disturbing something.
	Skipped Verdict = "skipped"
	// Doubtful works, but is less safe than it could be.
	Doubtful Verdict = "warning"
	Broken   Verdict = "failed"
)

// Step is one line of a checkup. Its text may be a target's.
type Step struct {
	Name    StepName
	Verdict Verdict
	Detail  string
	// Err is set if the step is Broken or Doubtful. [errcode.Hint] gives the next step.
	Err error
}

// Checkup is the steps for one TARGET, local port or session, in order. Only the last can be Broken.
type Checkup struct {
	Subject string
	Steps   []Step
}

// Err returns the failure that has ended the checkup, if one has.
func (c *Checkup) Err() error {
	if len(c.Steps) == 0 || c.Steps[len(c.Steps)-1].Verdict != Broken {
		return nil
	}
	return c.Steps[len(c.Steps)-1].Err
}

func (c *Checkup) pass(name StepName, format string, args ...any) {
	c.note(Step{Name: name, Verdict: Passed, Detail: fmt.Sprintf(format, args...)})
}

func (c *Checkup) skip(name StepName, format string, args ...any) {
	c.note(Step{Name: name, Verdict: Skipped, Detail: fmt.Sprintf(format, args...)})
}

// warn notes a doubt, unless err is nil.
func (c *Checkup) warn(name StepName, err error) {
	if err != nil {
		c.note(Step{Name: name, Verdict: Doubtful, Detail: err.Error(), Err: err})
	}
}

// note joins the findings of one step, which has one for each port or service.
func (c *Checkup) note(s Step) {
	switch i := c.index(s.Name); {
	case c.Err() != nil:
	case i < 0:
		c.Steps = append(c.Steps, s)
	case !slices.Contains(strings.Split(c.Steps[i].Detail, "; "), s.Detail):
		step := &c.Steps[i]
		step.Detail += "; " + s.Detail
		if s.Verdict != Skipped && step.Verdict != Doubtful {
			step.Verdict, step.Err = s.Verdict, s.Err
		}
	}
}

// fail ends the checkup, unless err is nil. If an earlier step has that name, it and the steps after it are replaced.
func (c *Checkup) fail(name StepName, err error) {
	if err == nil || c.Err() != nil {
		return
	}
	if i := c.index(name); i >= 0 {
		c.Steps = c.Steps[:i]
	}
	c.Steps = append(c.Steps, Step{name, Broken, err.Error(), err})
}

func (c *Checkup) index(name StepName) int {
	return slices.IndexFunc(c.Steps, func(s Step) bool { return s.Name == name })
}

// walk runs steps until one fails.
func (c *Checkup) walk(steps ...func()) {
	for _, step := range steps {
		if c.Err() == nil {
			step()
		}
	}
}

// inspect judges a session by what its backend knows, and sends nothing.
func (c *Checkup) inspect(a backend.Attachment, wanted []uint64) {
	if a.State != backend.Running {
		c.fail(StepLogin, errNotRunning(a))
		return
	}
	c.pass(StepLogin, "attached as %s and running, with queue depth %d after %d reconnects", a.Name, a.QueueDepth,
		a.Reconnects)
	if a.Unchecked != "" {
		c.warn(StepLogin, fmt.Errorf("the path of %s is not checked beyond the local port: %s", a.Name, a.Unchecked))
	}
	c.judgeDisks(a, wanted)
}

func errNotRunning(a backend.Attachment) error {
	text, next := fmt.Sprintf("attached as %s, but %s", a.Name, a.State),
		"The session reconnects by itself once the target accepts it."
	switch {
	case a.State == backend.Stopped:
		next = "The daemon is not running, and I/O waits. Start it with `srpinit daemon`."
	case a.State == ibsrp.Unreachable:
		text += ": " + a.Reason
		next = "Check the cables and the switch ports at both ends. The session resumes once the path is back."
	case a.Frontend == backend.Kernel:
		next += " dmesg says why it cannot yet."
	case a.Reason != "":
		text += ": " + a.Reason
	}
	return errcode.Wrap(errcode.Failed, errors.New(text), next+" `srpinit logout --force "+a.Name+"` gives it up.")
}

func (c *Checkup) judgeDisks(a backend.Attachment, wanted []uint64) {
	initiator := cmp.Or(a.Initiator, "ID of "+a.Name)
	expected := slices.DeleteFunc(slices.Clone(wanted), func(n uint64) bool { return slices.Contains(a.Retired, n) })
	if len(a.Disks)+len(expected) == 0 && len(a.Retired) > 0 { // the health step says if that is against the file
		c.skip(StepLUNs, "%s has no disk left; its retired LUNs are %s", a.Name, list(a.Retired))
		return
	}
	err := backend.CheckLUNs(expected, a.Disks, func(d backend.Disk) uint64 { return d.Number }, initiator)
	if err != nil {
		kind, next := errcode.Classify(err)
		c.fail(StepLUNs, errcode.Wrap(kind, err, next+" `srpinit rescan` picks up new ones."))
	}
	for _, d := range a.Disks {
		switch {
		case d.Unfenced():
			c.fail(StepLUNs, errcode.Wrap(errcode.Failed, fmt.Errorf("LUN %d fails writes: %s", d.Number, d.Problem), ""))
		case d.Fault.Barred() || d.Fault == backend.FaultExport || d.Fault == backend.FaultWriteLost:
			// The health step has the advice.
			c.fail(StepLUNs, errcode.Wrap(errcode.Failed, fmt.Errorf("LUN %d: %s", d.Number, d.Problem), ""))
		case d.Problem != "":
			c.fail(StepLUNs, errcode.Wrap(errcode.Failed, fmt.Errorf("LUN %d fails all I/O: %s", d.Number, d.Problem),
				"Unmount it, and run `srpinit rescan`."))
		}
		c.pass(StepLUNs, "LUN %d is %s", d.Number, cmp.Or(d.Device, "export "+d.Export))
	}
}

// list spells the items of a finding.
func list[T any](items []T) string { return strings.Trim(fmt.Sprint(items), "[]") }
