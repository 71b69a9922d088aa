package kernel

import (
	"cmp"
	"errors"
	"runtime"
	"slices"
	"strconv"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

func explainIBLogin(err error) error {
	if rej, ok := errors.AsType[*connection.RejectError](err); ok && rej.Reason == ib.RejectInvalidServiceID {
		return errcode.Wrap(errcode.Refused, err, "Compare service_id with `srpinit list -c`, or wait if the target is starting.")
	}
	if errors.Is(err, ibsrp.ErrNoSM) {
		return explainTimeout(err, errcode.CheckSM)
	}
	return explainTimeout(err, "`srpinit list` shows whether the subnet manager and the target's software answer.")
}

// explainRDMACMLogin covers the kernel's login to an IP address, which may be on either fabric.
func (b *Backend) explainRDMACMLogin(r ibsrp.Request, err error) error {
	if slices.ContainsFunc(b.ports.Adapters(), func(a localport.Adapter) bool { return a.RoCE && a.ID() == localport.ID(r.Port) }) {
		return errcode.OnRoCE(err)
	}
	return explainTimeout(err, "Check the address, and that the target answers a ping over IPoIB.")
}

// explainTimeout gives a timeout the advice for its place on InfiniBand.
func explainTimeout(err error, next string) error {
	if errors.Is(err, ibsrp.ErrNoPath) {
		return err
	}
	return errcode.OnTimeout(err, next)
}

// withoutRetry keeps a failure's text, kind and advice, but not its cause, which [login.Transient] goes by.
func withoutRetry(err error) error {
	kind, next := errcode.Classify(err)
	return errcode.Wrap(kind, errors.New(err.Error()), next)
}

// channels returns the most channels that the kernel opens for r. Left to itself, it takes no more than one a CPU.
func (b *Backend) channels(r ibsrp.Request) int {
	return cmp.Or(r.Options["ch_count"], int(sysfs.At(b.driver.Root, "sys/module/ib_srp/parameters").Number("ch_count")), runtime.NumCPU())
}

// warnOfDeviations names each stated value that the session does not have. The kernel changes them without a word.
func (b *Backend) warnOfDeviations(s ibsrp.Session, r ibsrp.Request) {
	for _, d := range b.driver.Deviations(s, r) {
		event := b.log.Warn().Str("path", s.Name)
		event = numberOrWord(event, "asked", d.Asked)
		event = numberOrWord(event, "granted", d.Granted)
		event.Msg("the session does not have the stated " + d.Key)
	}
}

func numberOrWord(event *zerolog.Event, key, value string) *zerolog.Event {
	if n, err := strconv.Atoi(value); err == nil {
		return event.Int(key, n)
	}
	return event.Str(key, value)
}

func (b *Backend) warnOfTwin(s ibsrp.Session) {
	others, _ := b.driver.Sessions() // only for a warning
	for _, other := range others {
		if other.Name != s.Name && other.Port == s.Port && other.IOCGUID == s.IOCGUID && other.IDExt == s.IDExt && other.Address() == s.Address() {
			b.log.Warn().Str("path", s.Name).Str("other", other.Name).
				Msg("this path is now attached twice, once under another initiator ID; that of srp_daemon -n is --initiator-ext target-guid")
		}
	}
}
