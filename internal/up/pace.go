package up

import (
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/linux/hotplug"
	"github.com/srpinit/srpinit/internal/resolve"
)

// Our choices, for the longest time between a daemon's passes.
const (
	// calmTime holds while everything is up on the kernel's sessions, whose changes all have a sign.
	calmTime = 5 * time.Minute
	// watchfulTime holds while something is missing, or the daemon has sessions. Their states change without a sign.
	watchfulTime = 5 * time.Second
	// bellTime is the longest sleep between looks for a sign, in case the bell misses one.
	bellTime = 30 * time.Second
)

// pacer tells a daemon when a pass may find something new.
// A pass reads every session, which is too much for each second.
type pacer struct {
	devices *hotplug.Watcher
	// bell is nil if there is none, as for a tree of files.
	bell *hotplug.Bell
	// modified has a time for each of dirs.
	dirs     []string
	modified []time.Time
	attempts int

	// changed and passed are when there last was a sign and a pass.
	changed, passed time.Time
}

// watchedDirs returns where suppressed sessions, records and drains are written.
func (rc *Reconciler) watchedDirs() []string {
	return []string{string(SuppressedIn(rc.RunDir)), filepath.Dir(rc.recordFile()), string(resolve.DrainsIn(rc.RunDir))}
}

func newPacer(m *Reconciler) *pacer {
	p := &pacer{devices: hotplug.New(m.Root), dirs: m.watchedDirs()}
	if m.Root == "/" {
		p.bell, _ = hotplug.NewBell(reactionTime, p.dirs...) // without one, the daemon wakes more often
	}
	return p
}

func (p *pacer) close() {
	p.devices.Close()
	if p.bell != nil {
		p.bell.Close()
	}
}

// due reports whether to make a pass now. After a sign, the pause between passes grows, up to its limit.
func (p *pacer) due(r *run) bool {
	now := time.Now()
	modified := p.modificationTimes()
	if p.devices.Changed() || r.attempts != p.attempts || !slices.EqualFunc(modified, p.modified, time.Time.Equal) {
		p.changed, p.modified, p.attempts = now, modified, r.attempts
	}
	if now.Before(p.next(r)) {
		return false
	}
	p.passed = now
	return true
}

// next returns when a pass is due without a further sign.
func (p *pacer) next(r *run) time.Time {
	limit := calmTime
	if r.daemonSessions || slices.ContainsFunc(r.steps(), awaited) {
		limit = watchfulTime
	}
	return p.passed.Add(min(limit, 2*p.passed.Sub(p.changed)))
}

// sleep returns how long the daemon may sleep before it calls due, and what may wake it sooner.
func (p *pacer) sleep(r *run) (time.Duration, <-chan struct{}) {
	if p.bell == nil {
		return reactionTime, nil
	}
	return min(max(time.Until(p.next(r)), reactionTime), bellTime), p.bell.C
}

// awaited reports whether a later pass may still do what s stands for.
func awaited(s Step) bool { return s.Action == "" || s.failed() && (s.IsMount || len(s.Sessions) == 0) }

func (p *pacer) modificationTimes() []time.Time {
	times := make([]time.Time, len(p.dirs))
	for i, dir := range p.dirs {
		if info, err := os.Stat(dir); err == nil {
			times[i] = info.ModTime()
		}
	}
	return times
}
