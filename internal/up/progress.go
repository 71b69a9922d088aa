package up

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/wire"
)

// Our choices: when Up first says how far it has come, and how often after that.
const (
	firstProgress = 5 * time.Second
	progressTime  = 10 * time.Second
)

// showProgress logs how far Up has come, if that is due.
func (r *run) showProgress(ctx context.Context) {
	if time.Now().Before(r.progressDue) {
		return
	}
	r.progressDue = time.Now().Add(progressTime)
	var pending []string
	for _, t := range r.targets {
		if !t.IsUp() && t.Action != Skip || t.busy || t.awaited != nil {
			pending = append(pending, t.title())
		}
	}
	for _, m := range r.mounts {
		if m.Action == "" {
			pending = append(pending, m.title())
		}
	}
	all := len(r.targets) + len(r.mounts)
	text := fmt.Sprintf("after %v, %d of %d targets and mounts are done", time.Since(r.began).Round(time.Second),
		all-len(pending), all)
	if len(pending) > 0 {
		text += "; working on " + firstFew(pending, ", ")
	}
	event := r.log().Info()
	if n := r.countKernelSessions(ctx); n > 0 {
		event.Int("sessions", n)
	}
	event.Msg(wire.Line(text))
}

// countKernelSessions shows the progress within a target, whose logins may take seconds each.
func (r *run) countKernelSessions(ctx context.Context) (n int) {
	_ = r.withHost(func(h *attach.Host) error { // the logins report a failure
		sessions, err := h.Kernel.List(ctx)
		n = len(sessions)
		return err
	})
	return n
}

// firstFew joins the first few texts, and counts the others.
func firstFew(texts []string, separator string) string {
	const most = 3
	if len(texts) <= most {
		return strings.Join(texts, separator)
	}
	return fmt.Sprint(strings.Join(texts[:most], separator), separator, len(texts)-most, " more")
}
