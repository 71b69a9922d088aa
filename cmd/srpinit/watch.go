package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/ioc"
)

// eventJSON has a service or a failure.
type eventJSON struct {
	Event   string       `json:"event"`
	Service *serviceJSON `json:"service,omitempty"`
	Failure *failureJSON `json:"failure,omitempty"`
}

// watch prints one line an event, also under --json. It ends when nobody reads them.
func (a *app) watch(ctx context.Context, host *attach.Host, filter listFilter) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var broken error
	write := func(e eventJSON) {
		var err error
		if a.json {
			err = a.encoder().Encode(e)
		} else if e.Service != nil {
			_, err = fmt.Fprintln(a.stdout, e.Event, e.Service.Port, e.Service.AddTarget)
		}
		broken = cmp.Or(broken, err)
		if broken != nil {
			stop()
		}
	}
	var present, skipped int
	err := host.Resolver.Watch(ctx, func(e ioc.Event) {
		name, change := "added", 1
		if e.Kind == ioc.Removed {
			name, change = "removed", -1
		}
		present += change
		if options, ok := filter.admit(e.Target); ok {
			write(eventJSON{Event: name, Service: new(describeService(host, e.Target, options))})
		} else {
			skipped += change
			a.log.Info().Stringer(name, e.Target.Controller.GUID).Msg(skippedText(skipped, present))
		}
	}, func(err error) {
		a.report(err)
		write(eventJSON{Event: "failed", Failure: &describeFailures([]error{err})[0]})
	})
	return cmp.Or(err, broken)
}
