// Package report gathers the files of a support case, and writes them as one archive.
//
// It is for a machine that is broken. Each [Part] has a limit of time and of size, and one that fails ends no other.
// No part changes anything, or sends a command to a disk.
package report

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/srpinit/srpinit/internal/support/bytesize"
	"github.com/srpinit/srpinit/internal/support/fanout"
)

// Our choices.
const (
	// maxSize and maxFiles bound one part.
	maxSize  = 8 << 20
	maxFiles = 10000
	// lastWords is how long a part that is out of time has to hand in what it has.
	lastWords = time.Second
)

// Part is one thing to collect: a file of the archive, or a directory.
type Part struct {
	Name string
	// About says what it is, or which command prints it.
	About string

	collect func(ctx context.Context, out *files) error
}

// State says what has become of a part.
type State string

// The states.
const (
	Collected State = "collected"
	// Absent has nothing to collect on this machine.
	Absent State = "absent"
	// Failed may have left some of its files.
	Failed State = "failed"
)

// Outcome is a part after [Collect].
type Outcome struct {
	Name, About string
	State       State
	// Note is why it is absent or has failed, or else what has been left out.
	Note string

	files []file
}

// absentError says that there is nothing to collect.
type absentError struct{ error }

// Collect runs all parts at once. It returns soon after limit, even if some are stuck.
func Collect(ctx context.Context, parts []Part, limit time.Duration) []Outcome {
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("not finished after %v", limit))
	defer cancel()
	return fanout.Map(len(parts), parts, func(p Part) Outcome { return p.run(ctx) })
}

func (p Part) run(ctx context.Context) Outcome {
	out := new(files)
	done := make(chan error, 1)
	// Nobody can wait for this goroutine: a read of a dead disk or of a hung driver's attribute never returns.
	go func() { done <- p.collect(ctx, out) }()
	var err error
	select {
	case err = <-done:
	case <-ctx.Done():
		select {
		case err = <-done:
		case <-time.After(lastWords):
			err = ctx.Err()
		}
	}
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}

	o := Outcome{Name: p.Name, About: p.About, State: Collected}
	var cut bool
	o.files, cut = out.take()
	_, absent := errors.AsType[absentError](err)
	switch {
	case absent:
		o.State, o.Note = Absent, err.Error()
	case err != nil:
		o.State, o.Note = Failed, err.Error()
	case cut:
		o.Note = fmt.Sprintf("cut to the last %s, or to %d files", bytesize.Format(maxSize), maxFiles)
	}
	return o
}

type file struct {
	name    string
	content []byte
}

// files is what one part has collected.
type files struct {
	mu   sync.Mutex
	list []file
	size int
	cut  bool
}

// add keeps as much of a file's end as there is room for. It reports whether there is room for more.
func (f *files) add(name string, content []byte) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	room := maxSize - f.size
	if room == 0 || len(f.list) == maxFiles {
		f.cut = true
		return false
	}
	if len(content) > room {
		f.cut = true
		content = content[len(content)-room:]
	}
	f.size += len(content)
	f.list = append(f.list, file{name, content})
	return true
}

func (f *files) take() (list []file, cut bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.list), f.cut
}

// tail is a writer that keeps the end of what it gets. That is more than maxSize bytes, if there were more.
type tail struct{ kept []byte }

func (t *tail) Write(b []byte) (int, error) {
	t.kept = append(t.kept, b...)
	if len(t.kept) > 2*maxSize {
		t.kept = slices.Delete(t.kept, 0, len(t.kept)-maxSize-1)
	}
	return len(b), nil
}
