package simulation

import (
	"fmt"
	"strings"
	"sync"
	"time"
)

// eventLog is the story of one schedule.
type eventLog struct {
	start time.Time
	// detailed adds each call and each command.
	detailed bool

	mu   sync.Mutex
	text strings.Builder
}

func (l *eventLog) event(format string, args ...any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	fmt.Fprintf(&l.text, "%10.5f %s\n", time.Since(l.start).Seconds(), fmt.Sprintf(format, args...))
}

func (l *eventLog) detail(format string, args ...any) {
	if l.detailed {
		l.event("    "+format, args...)
	}
}

func (l *eventLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}
