package attach

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
)

// admit returns t with the options of the rule that allows a service entry.
func (o Options) admit(e login.Target, t config.Target) (config.Target, error) {
	service := config.Target{IDExt: e.IDExt, IOCGUID: e.IOCGUID, ServiceID: e.Service, DGID: e.Addr.GID, PKey: e.Addr.PKey}
	if service.PKey == 0 {
		service.PKey = ib.DefaultPKey
	}
	switch rule, ok := o.Rules.Admit(service, !o.Fabric); {
	case ok:
		return rule.Apply(t), nil
	case rule.Origin == "":
		return t, errcode.Skipped(errcode.Denied, fmt.Errorf("%v: no rule allows it", e))
	default:
		return t, errcode.Skipped(errcode.Denied, fmt.Errorf("%v: the rule at %s denies it", e, rule.Origin))
	}
}

// Admits fails unless the rules let a login to a discovered service through.
func (o Options) Admits(t ioc.Target) error {
	_, err := o.admit(login.NewTarget(t.Addr, t.Controller, t.Service), config.Target{})
	return err
}

// AllowedBy reports whether a scan with those rules would log in to a.
func (a Attachment) AllowedBy(rules config.Rules) bool {
	s := a.kernel
	_, ok := rules.Admit(config.Target{IDExt: s.IDExt, IOCGUID: s.IOCGUID, ServiceID: s.ServiceID, DGID: s.DGID, PKey: s.PKey}, false)
	return ok && s.PKey != 0
}

// Key names a session in every run. It can be a file's name.
func (a Attachment) Key() string {
	if a.Frontend == Kernel {
		return fmt.Sprintf("%v-%v-%s-%s", a.IOCGUID, a.IDExt, a.Port, a.Address)
	}
	return fmt.Sprintf("%v-%v-%s", a.IOCGUID, a.IDExt, a.Initiator)
}

func requestKey(r ibsrp.Request) string {
	return Attachment{Frontend: Kernel, IOCGUID: r.Target.IOCGUID, IDExt: r.Target.IDExt, Port: r.Port.String(), Address: r.Address()}.Key()
}

// Holds is a directory with a file for each session that an operator has logged out. It holds nothing unless it exists.
type Holds string

// Has reports whether a key is held.
func (h Holds) Has(key string) bool { return h != "" && sysfs.At(string(h)).Has(key) }

// Keys returns all that is held.
func (h Holds) Keys() []string { return sysfs.At(string(h)).List("", "*") }

// Set holds a key, or releases it.
func (h Holds) Set(key string, held bool) (err error) {
	if path := filepath.Join(string(h), key); h == "" {
		return nil
	} else if held {
		err = os.WriteFile(path, nil, 0o644)
	} else {
		err = os.Remove(path)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (h Holds) check(key string, what fmt.Stringer) error {
	if h.Has(key) {
		return errcode.Skipped(errcode.Suppressed, fmt.Errorf("%v: it was logged out by hand, and stays so until `srpinit login` or `srpinit up`", what))
	}
	return nil
}
