package health

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/wire"
)

// pathID tells a path from all others in a report. It is zero for none.
type pathID struct {
	// key and session are the session's Key and Name. index is the path's place among the session's.
	key, session string
	index        int
	// ports is set for a path without a session.
	ports string
}

// pathsOf returns a session's paths, in its own order.
func pathsOf(a *backend.Attachment) []Path {
	inUse := Path{
		Session: a.Name, LocalPort: a.Port, TargetPort: a.Address, Foreign: !a.Ours,
		State: a.State, Reason: wire.Line(a.Reason), Works: a.State == backend.Running,
		DownSince: a.DownSince, Timers: a.Timers, Reconnects: a.Reconnects,
		id: pathID{key: a.Key(), session: a.Name},
	}
	if a.Trouble != "" && a.State != backend.Stopped {
		inUse.State, inUse.Reason, inUse.Works = Stalled, wire.Line(a.Trouble), false
	}
	if len(a.Paths) == 0 {
		return []Path{inUse}
	}
	var paths []Path
	active := activePath(a)
	for i, way := range a.Paths {
		p := inUse
		p.LocalPort, p.TargetPort, p.id.index = way.LocalPort(), way.Address, i
		own := backend.PathState{State: backend.Spare} // a daemon of the first release tells no more
		if i < len(a.PathStates) {
			own = a.PathStates[i]
			p.Reconnects = own.Reconnects
		} else if i != active {
			p.Reconnects = 0
		}
		// A session that is down has tried its spares too, so they share its state unless they know why they fail.
		explained := own.State == backend.Refused || own.State == backend.Unreachable || own.State == backend.Drained
		other := a.State == backend.Running && i != active
		if other || explained && a.State != backend.Running && (i != active || p.State != Stalled) {
			p.State, p.Reason, p.DownSince = own.State, wire.Line(own.Reason), own.DownSince
			p.Works = own.State == backend.Spare || own.State == backend.Running
		}
		paths = append(paths, p)
	}
	return paths
}

// activePath returns the index of the path that stands for a session.
func activePath(a *backend.Attachment) int {
	for i, p := range a.Paths {
		if p.Address == a.Address && p.LocalPort() == a.Port {
			return i
		}
	}
	return 0
}

func (d *diagnosis) missingPath(m MissingPath) Path {
	p := Path{
		LocalPort: m.LocalPort, TargetPort: m.TargetPort, State: Lost, Reason: wire.Line(m.Reason), DownSince: m.Since,
		id: pathID{key: m.Key, ports: m.LocalPort + " " + m.TargetPort},
	}
	for _, drain := range d.Drains {
		if ends(drain, m) {
			p.State, p.Reason, p.DownSince = backend.Drained, "", drain.Since
		}
	}
	return p
}

// ends reports whether a drain is why a path is missing.
func ends(drain resolve.Drain, m MissingPath) bool {
	for _, ended := range drain.Paths {
		if ended.Key == m.Key {
			return true
		}
	}
	return drain.Covers(m.LocalPort, m.TargetPort)
}

func drainedPath(drain resolve.Drain, ended resolve.DrainedPath) Path {
	return Path{
		LocalPort: ended.LocalPort, TargetPort: ended.TargetPort, State: backend.Drained, DownSince: drain.Since,
		id: pathID{key: ended.Key, ports: ended.LocalPort + " " + ended.TargetPort},
	}
}

// label names a path by what is known of it.
func (p Path) label() string {
	words := []string{"the path"}
	if p.LocalPort != "" {
		words = append(words, "from", p.LocalPort)
	}
	if p.TargetPort != "" {
		words = append(words, "to", p.TargetPort)
	}
	if p.Session != "" {
		words = append(words, "("+p.Session+")")
	}
	return strings.Join(words, " ")
}

func (t *target) subject(p Path) string { return t.label() + ": " + p.label() }

func (p Path) finding(level Level, cause Cause) Finding {
	return Finding{
		Level: level, Cause: cause, LocalPort: p.LocalPort, TargetPort: p.TargetPort, Since: p.DownSince, path: p.id,
	}
}

// judgePath says why one of a target's paths does not work.
func (d *diagnosis) judgePath(t *target, p Path) Finding {
	f := p.finding(Degraded, CausePathDown)
	f.Text = because(t.subject(p)+" is "+p.State, p.Reason)
	switch {
	case p.State == Stalled:
		f.Cause = CauseStalled
		f.Next = "Check that both ends and every switch between them pass packets of the same MTU."
		if !t.has(backend.Running) {
			f.Level = Failed
		}
	case p.State == backend.Drained:
		f.Cause = CauseDrained
		f.Next = fmt.Sprintf("`srpinit login %s` ends the drain.", d.drainedPort(p))
	case p.State == Lost && p.id.key == "":
		f.Cause = CausePathLost
		f.Text = because(t.subject(p)+" is not attached", p.Reason)
		f.Next = "`srpinit up` logs in, or says why it cannot."
		if p.awaitedBy != "" {
			f.Next = "It is asked again every few seconds. If it is wrong, run `srpinit logout " + p.TargetPort + "`."
		}
	case p.State == Lost:
		f.Cause = CausePathLost
		f.Next = "`srpinit up` logs in again. If the path has gone for good, run `srpinit up --forget-lost`."
	case backend.IsRefusal(p.State, p.Reason):
		f.Cause = CauseRefused
		f.Next = "Check that the target's port is enabled, and that its ACL has the ID that `srpinit identity` prints."
	case p.State == backend.Unreachable:
		f.Next = "Check the cables and the switch ports at both ends. The path is used again once it is back."
	default:
		f.Next = "The session reconnects by itself once it reaches the target. `srpinit doctor` tests each step."
	}
	return f
}

// drainedPort returns the port whose drain has taken a path out of use.
func (d *diagnosis) drainedPort(p Path) string {
	for _, drain := range d.Drains {
		if ends(drain, MissingPath{Key: p.id.key, LocalPort: p.LocalPort, TargetPort: p.TargetPort}) {
			return drain.Port
		}
	}
	return cmp.Or(p.TargetPort, "PORT")
}
