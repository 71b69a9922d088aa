package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
)

// takeConfigName returns the addresses of the config file's target that args name, and nil if they name none.
// It gives f the target's keys, where the flags say nothing. Text that is a TARGET is never a name.
func (a *app) takeConfigName(args []string, f *loginFlags) ([]config.Target, error) {
	for _, text := range args {
		e, named := a.cfg.Entry(text)
		_, err := config.ParseTarget(text)
		if !named || err == nil {
			continue
		}
		if len(args) > 1 {
			err := fmt.Errorf("%s is a target of the config file, whose keys would not fit the other arguments", e.Name)
			return nil, badInput(err, "Log in to it by itself, or run `srpinit up`.")
		}
		how := a.reconcilerFor(a.cfg, false).AttachOptions(e)
		if !f.statesFrontend() {
			f.frontend, f.socket = string(how.Frontend), how.Socket
		}
		if len(f.LUNs) == 0 {
			f.LUNs = e.LUNs
		}
		f.readOnly, f.join = f.readOnly || how.ReadOnly, f.join || how.Join
		f.IDExt, f.Class, f.PKey = cmp.Or(f.IDExt, e.IDExt), cmp.Or(f.Class, e.Class), cmp.Or(f.PKey, e.PKey)
		return e.Paths, nil
	}
	return nil, nil
}

func (f *loginFlags) statesFrontend() bool {
	return f.socket != "" || !strings.EqualFold(strings.TrimSpace(f.frontend), string(backend.Auto))
}

// withSocketOfRetired returns how with the socket from which a LUN that the login names has been retired, if there is
// just one. The LUN goes back there, unless the flags say otherwise.
func withSocketOfRetired(
	ctx context.Context, host *attach.Host, args []string, f *loginFlags, how backend.AttachOptions,
) backend.AttachOptions {
	if len(f.LUNs) == 0 || f.statesFrontend() || f.foreground {
		return how
	}
	all, _ := host.Sessions(ctx) // the login reports a daemon that does not answer
	all = slices.DeleteFunc(all, func(s backend.Attachment) bool {
		return !slices.ContainsFunc(s.Retired, func(n uint64) bool { return slices.Contains(f.LUNs, n) })
	})
	if len(all) == 0 {
		return how
	}
	var sockets []string
	for _, text := range args {
		found, _ := host.Find(ctx, all, text) // one that is not attached has no socket
		for _, s := range found {
			sockets = append(sockets, s.Socket)
		}
	}
	sockets = slices.Compact(sockets)
	if len(sockets) == 1 && sockets[0] != "" {
		how.Frontend, how.Socket = backend.Socket, sockets[0]
	}
	return how
}
