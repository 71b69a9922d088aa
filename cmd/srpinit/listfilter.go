package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
)

// listFilter is list's --rules and --initiator-ext. Only the flags count, so that plain `list -c` equals ibsrpdm on
// any machine.
type listFilter struct {
	rules    config.Rules
	identity login.Identity
	// loginFlags gives a login the same identity.
	loginFlags string
}

func newListFilter(flags *pflag.FlagSet, cfg config.Config) (f listFilter, err error) {
	f.rules = config.Rules{{Allow: true}}
	if flags.Changed("rules") {
		f.rules = cfg.FileRules
		if f.rules == nil {
			return f, badInput(errors.New("--rules names no file"), "")
		}
	}
	if ext := flags.Lookup("initiator-ext"); ext.Changed {
		f.identity, f.loginFlags = cfg.Identity, " --initiator-ext "+strings.TrimSpace(ext.Value.String())
	}
	return f, nil
}

// admit returns what t's add_target line gains, unless the rules skip it.
func (f listFilter) admit(t ioc.Target) (options []string, ok bool) {
	rule, ok := f.rules.Admit(config.Target{
		IDExt: t.Service.IDExt, IOCGUID: t.Controller.GUID, ServiceID: t.Service.ID, DGID: t.Addr.GID, PKey: t.Addr.PKey,
	}, false)
	if f.identity.ExtSource != login.ExtFixed || f.identity.Ext != 0 {
		options = append(options, "initiator_ext="+f.identity.Extension(login.NewTarget(t.Addr, t.Controller,
			t.Service)).String())
	}
	return append(options, rule.Options...), ok
}

func skippedText(skipped, all int) string {
	return fmt.Sprintf("the rules skip %d of %d services", skipped, all)
}

// fabricNames returns the arguments of list if they name things on InfiniBand, and nothing if they are RoCE hosts.
// What is both a GID and an IPv6 address is a GID on a machine that has InfiniBand.
func fabricNames(args []string, hasFabric bool) (names []config.Target, err error) {
	for _, arg := range args {
		t, _ := config.ParseTarget(arg)
		_, notAddress := netip.ParseAddr(strings.TrimSpace(arg))
		if t.Form == config.FormIOCGUID && (hasFabric || notAddress != nil) {
			names = append(names, t)
		}
	}
	if len(names) > 0 && len(names) < len(args) {
		return nil, badInput(errors.New("some arguments are on InfiniBand, and some are hosts"), "List them apart.")
	}
	return names, nil
}

// scanFor returns the services that have one of the names, or all if there is no name.
func scanFor(ctx context.Context, host *attach.Host, names []config.Target) ([]ioc.Target, []error) {
	found, failures := host.Resolver.Scan(ctx)
	if len(names) == 0 || len(found) == 0 {
		return found, failures
	}
	var wanted []ioc.Target
	for _, name := range names {
		named, err := host.Resolver.Named(found, name)
		if err != nil {
			failures = append(failures, err)
		}
		wanted = append(wanted, named...)
	}
	return slices.DeleteFunc(found, func(t ioc.Target) bool {
		return !slices.ContainsFunc(wanted, func(w ioc.Target) bool {
			return w.Addr == t.Addr && w.Controller.GUID == t.Controller.GUID && w.Service == t.Service
		})
	}), failures
}
