package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/pflag"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
)

// listFilter is list's --rules and --initiator-ext. Only the flags count, so that plain `list -c` equals ibsrpdm on any machine.
type listFilter struct {
	rules    config.Rules
	identity login.Identity
	// loginFlags gives a login the same identity.
	loginFlags string
}

func newListFilter(flags *pflag.FlagSet, cfg config.Config) (f listFilter, err error) {
	f.rules = config.Rules{{Allow: true}}
	if flags.Changed("rules") {
		if f.rules = cfg.FileRules; f.rules == nil {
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
		options = append(options, "initiator_ext="+f.identity.Extension(login.NewTarget(t.Addr, t.Controller, t.Service)).String())
	}
	return append(options, rule.Options...), ok
}

func skippedText(skipped, all int) string {
	return fmt.Sprintf("the rules skip %d of %d services", skipped, all)
}
