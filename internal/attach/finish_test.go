package attach

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
)

const forever = 24 * time.Hour

// lastDisk is how the only session of a machine behaves at shutdown. It has one file system.
type lastDisk struct {
	busyFor, downFor, unmountTakes, syncTakes time.Duration
	// Writes end between these two times.
	writesFrom, writesUntil time.Duration
}

// stoppingMachine implements [shutdownSteps].
type stoppingMachine struct {
	lastDisk
	began time.Time
	// attached ends with the session.
	attached context.Context //nolint:containedctx // It is the state of the fake, and no call's context.
	detach   context.CancelFunc

	mu        sync.Mutex
	unmounted bool
	events    []string
}

func (m *stoppingMachine) note(event string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.events = append(m.events, event)
	m.unmounted = m.unmounted || event == "unmount"
}

func (m *stoppingMachine) isMounted() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return !m.unmounted
}

func (m *stoppingMachine) sessions(ctx context.Context) []backend.Attachment {
	if cmp.Or(ctx.Err(), m.attached.Err()) != nil {
		return nil
	}
	return []backend.Attachment{{Name: "srp0"}}
}

func (m *stoppingMachine) down(_ context.Context, sessions []backend.Attachment) []backend.Attachment {
	if time.Since(m.began) < m.downFor {
		return sessions
	}
	return nil
}

func (m *stoppingMachine) written([]backend.Attachment) uint64 {
	return uint64(min(max(time.Since(m.began), m.writesFrom), m.writesUntil) - m.writesFrom)
}

func (m *stoppingMachine) unmount(sessions []backend.Attachment, _ map[string]bool) {
	if len(sessions) == 0 || !m.isMounted() || time.Since(m.began) < m.busyFor {
		return
	}
	ctxtime.Sleep(m.attached, m.unmountTakes)
	if m.attached.Err() == nil {
		m.note("unmount")
	}
}

func (m *stoppingMachine) sync(ctx context.Context) {
	ctxtime.Sleep(ctx, m.syncTakes)
	if ctx.Err() == nil {
		m.note("sync")
	}
}

func (m *stoppingMachine) logOut(ctx context.Context, sessions []backend.Attachment, force bool) []error {
	switch {
	case len(sessions) == 0:
		return nil
	case force:
		m.note("force")
	case m.isMounted() || len(m.down(ctx, sessions)) > 0:
		return []error{errors.New("refused")}
	default:
		m.note("logout")
	}
	m.detach()
	return nil
}

func (m *stoppingMachine) giveUp(ctx context.Context, lost []backend.Attachment) {
	m.logOut(ctx, lost, true)
}

func (*stoppingMachine) warn([]error) {}

func TestAShutdownForcesOnlyWhatItMust(t *testing.T) {
	const s, limit = time.Second, 20 * time.Minute
	for name, c := range map[string]struct {
		disk        lastDisk
		daemonLasts bool
		want        string
		takes       time.Duration
	}{
		"idle":            {want: "unmount logout"},
		"slow service":    {disk: lastDisk{busyFor: 90 * s}, want: "unmount logout", takes: 90 * s},
		"always busy":     {disk: lastDisk{busyFor: forever, syncTakes: 5 * s}, want: "sync force", takes: 105 * s},
		"long unmount":    {lastDisk{unmountTakes: 600 * s, writesUntil: 600 * s}, false, "unmount logout", 600 * s},
		"silent target":   {disk: lastDisk{unmountTakes: forever, syncTakes: forever}, want: "force", takes: 130 * s},
		"endless writer":  {lastDisk{busyFor: forever, writesUntil: forever}, false, "sync force", limit},
		"path returns":    {disk: lastDisk{downFor: 20 * s}, want: "unmount logout", takes: 20 * s},
		"no path":         {disk: lastDisk{downFor: forever, unmountTakes: forever}, want: "force", takes: 30 * s},
		"root's, slow":    {lastDisk{busyFor: 10 * s}, true, "unmount logout", 10 * s},
		"root's, busy":    {lastDisk{busyFor: forever}, true, "sync", 100 * s},
		"root's, no path": {lastDisk{downFor: forever, unmountTakes: forever}, true, "force", 30 * s},
		"long sync": {
			disk: lastDisk{busyFor: forever, syncTakes: 200 * s, writesFrom: 110 * s, writesUntil: 300 * s},
			want: "sync force", takes: 300 * s,
		},
		"endless sync": {
			disk: lastDisk{busyFor: forever, syncTakes: forever, writesUntil: forever}, want: "force", takes: limit + 30*s,
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m := &stoppingMachine{lastDisk: c.disk, began: time.Now()}
				m.attached, m.detach = context.WithCancel(t.Context())
				ctx, cancel := context.WithTimeout(t.Context(), limit)
				defer cancel()
				f := finisher{steps: m, timeout: 30 * s, grace: 100 * s, daemonLasts: c.daemonLasts}
				check.DeepEqual(t, f.run(ctx), nil)
				check.Equal(t, strings.Join(m.events, " "), c.want)
				took := time.Since(m.began)
				check.That(t, took >= c.takes && took <= c.takes+2*s, "it has taken %v, want %v", took, c.takes)
			})
		})
	}
}

func TestAShutdownSeesWritesThatEitherSideCounts(t *testing.T) {
	tree := fakesys.Tree(t.TempDir())
	s := Shutdown{Host: new(Host)}
	s.Host.Driver.Root = string(tree)
	written := func(io backend.IO) uint64 {
		return s.written([]backend.Attachment{{Disks: []backend.Disk{{Device: "/dev/nbd0", IO: []backend.IO{io}}}}})
	}
	idle := written(backend.IO{})
	check.Equal(t, written(backend.IO{Reads: 1, ReadBytes: 512}), idle)
	check.That(t, written(backend.IO{WriteBytes: 512}) != idle, "the daemon's count is ignored")
	check.NoError(t, tree.Put("sys/class/block/nbd0", "queue/iostats 1", "stat 0 0 0 0 1 0 8 0 0 0 0 0 0 0 0"))
	check.That(t, written(backend.IO{}) != idle, "the kernel's count is ignored")
}
