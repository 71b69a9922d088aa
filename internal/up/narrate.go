package up

import (
	"strings"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/internal/advice"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/wire"
)

// Our choices: a wait that is shorter is not worth a line. A boot's includes loading modules.
const (
	quietTime     = time.Second
	bootQuietTime = 3 * time.Second
)

func (r *run) quiet() time.Duration {
	if r.Patient {
		return bootQuietTime
	}
	return quietTime
}

// narrate logs what has changed since it last did. Up leaves its successes to its result.
func (r *run) narrate() {
	r.narrateSkips()
	for _, t := range r.targets {
		r.say("target", t.Step, t.awaited, &t.said)
	}
	for _, m := range r.mounts {
		if m.routine || m.awaitsMap() && (time.Since(m.found) < firstProgress || time.Since(m.saidAt) < progressTime) {
			continue
		}
		before := m.said
		r.say("mount", m.Step, nil, &m.said)
		if m.said != before {
			m.saidAt = time.Now()
		}
	}
}

func (r *run) narrateSkips() {
	for _, t := range r.targets {
		for _, err := range t.skipped {
			if isDrain(err) { // Up has a step for it, and a daemon logs each port once
				continue
			}
			log := r.log().Output(t.log)
			if errcode.SkipOf(err) == errcode.Denied {
				log = log.Output(t.denials)
			}
			log.Info().Str("target", t.Name).Msg("skipping " + wire.Line(err.Error()))
		}
	}
}

func (r *run) say(noun string, s Step, awaited []error, said *string) {
	level, text := zerolog.InfoLevel, ""
	switch {
	case s.Action == Skip && s.IsMount:
		text = "leaving it: " + r.causes(s.Errs)
	case s.Action == Skip:
	case s.Action == "" && (time.Since(r.began) < r.quiet() || len(s.Errs) == 0):
		return
	case s.Action == "":
		text = "waiting: " + r.causes(s.Errs)
	case len(awaited) > 0:
		level, text = zerolog.WarnLevel, "waiting: "+r.causes(awaited)
	case s.failed():
		level, text = zerolog.WarnLevel, "waiting: "+r.causes(s.Errs)
		if r.givesUp(s) { // its result says so
			return
		}
	case len(s.Errs) > 0 && (r.continuous || r.RequireAll):
		level, text = zerolog.WarnLevel, "partly up, and waiting: "+r.causes(s.Errs)
	case r.continuous || *said != "":
		text = "up: " + strings.Join(s.Devices, " ")
	}
	if text != *said && text != "" {
		r.log().WithLevel(level).Str(noun, s.Name).Msg(wire.Line(text))
	}
	*said = text
}

// givesUp reports whether a step that has failed will not be waited for.
func (r *run) givesUp(s Step) bool {
	return !r.continuous && (s.IsMount || !errcode.Retryable(s.Errs[0]) && !r.Patient)
}

// command is what the reader of the log can change: the flags that up and daemon share, or in a boot none.
func (rc *Reconciler) command() advice.Command {
	if rc.Patient {
		return advice.Command{}
	}
	flags := []string{"timeout", "via", "rules", "initiator-ext", "initiator-guid"}
	return advice.Command{Flags: flags, FollowsFile: true}
}

// causes names the first few failures, and the next step for the first.
func (r *run) causes(errs []error) string {
	if len(errs) == 0 {
		return ""
	}
	var texts []string
	for _, err := range errs {
		texts = append(texts, strings.Join(strings.Fields(err.Error()), " "))
	}
	next := errcode.Hint(errs[0])
	return strings.TrimSpace(firstFew(texts, "; ") + ". " + r.command().Fit(next))
}

// noteDropped logs what a daemon has taken down, and each new reason why it could not.
func (r *run) noteDropped(steps []Step) {
	known := make(map[string]bool)
	for _, s := range r.dropped {
		known[r.causes(s.Errs)] = len(s.Errs) > 0
	}
	for _, s := range steps {
		switch {
		case !r.continuous || known[r.causes(s.Errs)]:
		case s.failed():
			r.log().Warn().Msg(wire.Line("the config file no longer names this, but it stays: " + r.causes(s.Errs)))
		case s.Action == Skip:
			r.log().Info().Str("name", s.Name).Msg(wire.Line("leaving it: " + r.causes(s.Errs)))
		default:
			r.log().Info().Str("name", s.Name).Str("source", s.Source).Str("action", string(s.Action)).
				Msg("the config file no longer names this")
		}
	}
	r.dropped = steps
}
