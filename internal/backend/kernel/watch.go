package kernel

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/wire"
	"github.com/srpinit/srpinit/mad"
)

// Our choices. Together they remove an unmapped LUN within a minute, but not one that is mapped again at once.
const (
	lunTick = 45 * time.Second
	// goneTick follows a look that has found a new fault.
	goneTick = 5 * time.Second
	// roundTime bounds what is done about one look.
	roundTime = time.Minute
)

// lunOnPath names a disk of a session.
type lunOnPath struct {
	path, device string
	lun          uint64
}

// lunWatch is what the daemon remembers from its last look at the LUNs.
type lunWatch struct {
	*Backend
	paths *pathLog
	// checker has the local ports that have served the last look, if they can serve the next.
	checker *Backend
	faults  map[lunOnPath]backend.Fault
	// reported is the failures that have been logged, and still last.
	reported []string
}

// run keeps the tended sessions' disks in line with their targets until ctx ends.
func (w *lunWatch) run(ctx context.Context) {
	defer w.closePorts()
	for pause := goneTick; ; {
		ctxtime.Sleep(ctx, pause)
		if ctx.Err() != nil {
			return
		}
		pause = lunTick
		if w.round(ctx) {
			pause = goneTick
		}
	}
}

// round looks once, and reports whether it has found a new fault.
func (w *lunWatch) round(ctx context.Context) (worse bool) {
	limited, cancel := context.WithTimeout(ctx, roundTime)
	defer cancel()
	var sessions []backend.Attachment
	for _, s := range w.tended() {
		sessions = append(sessions, w.newAttachment(s, nil))
	}
	if len(sessions) == 0 {
		w.closePorts()
		w.paths.checked(nil)
		return false
	}
	looks, err := w.look(limited, sessions)
	if err != nil {
		w.report([]error{fmt.Errorf("cannot look after the LUNs: %w", err)})
		return false
	}
	if ctx.Err() != nil {
		return false
	}
	w.paths.checked(looks)
	before := w.faults
	worse = w.noteFaults(looks)
	r := refresh{Backend: w.Backend, looks: looks}
	r.removable = func(s ibsrp.Session, d ibsrp.Disk, fault backend.Fault) bool {
		return fault == backend.FaultGone && before[lunOnPath{s.Name, d.Device, d.Number}] == fault
	}
	if r.run(limited) && ctx.Err() == nil {
		w.Tune(ctx)
	}
	for _, l := range looks {
		if l.err != nil {
			r.failures = append(r.failures, fmt.Errorf("cannot look after the LUNs of %s: %w", l.Name, l.err))
		}
	}
	if ctx.Err() == nil {
		w.report(r.failures)
	}
	return worse
}

// look keeps InfiniBand ports open while all is well, as opening them is much of its cost.
// It trusts a failure only from ports that it has just read: an adapter may have come, or changed its address.
func (w *lunWatch) look(ctx context.Context, sessions []backend.Attachment) ([]*look, error) {
	failed := func(l *look) bool { return !l.running || l.err != nil }
	if w.checker != nil {
		if looks := w.checker.lookAt(ctx, sessions, false); !slices.ContainsFunc(looks, failed) {
			return looks, nil
		}
		w.closePorts()
	}
	ports, err := w.ports.Renewed()
	if err != nil {
		return nil, err
	}
	w.checker = New(w.cfg, w.driver, ports, w.log)
	looks := w.checker.lookAt(ctx, sessions, false)
	if slices.ContainsFunc(looks, func(l *look) bool { return failed(l) || l.DGID == mad.GID{} }) {
		w.closePorts()
	}
	return looks, nil
}

func (w *lunWatch) closePorts() {
	if w.checker != nil {
		_ = w.checker.ports.Close() // they have only carried queries
		w.checker = nil
	}
}

// noteFaults logs the faults that have begun or ended, and reports whether one has begun.
func (w *lunWatch) noteFaults(looks []*look) (begun bool) {
	faults := make(map[lunOnPath]backend.Fault)
	var worse, better changeLog
	for _, l := range looks {
		for _, d := range l.disks {
			key, found := lunOnPath{l.Name, d.Device, d.Number}, findingOf(l.survey, d.Number)
			fault, problem := w.faultOf(l.Session, d, found)
			if found == nil && !d.Offline || !l.running { // nothing new is known
				fault = w.faults[key]
			}
			faults[key] = fault
			switch fault {
			case w.faults[key]:
			case "":
				better.add(l.Session, d, "a disk works again")
			default:
				worse.add(l.Session, d, "a disk has failed: "+problem)
			}
		}
	}
	w.faults = faults
	better.write(w.log)
	return worse.writeAt(w.log, zerolog.WarnLevel)
}

// report logs the failures that the last round did not have.
func (w *lunWatch) report(failures []error) {
	var texts []string
	for _, err := range failures {
		text := wire.Line(err.Error())
		if !slices.Contains(w.reported, text) {
			w.log.Warn().Msg(text)
		}
		texts = append(texts, text)
	}
	w.reported = texts
}
