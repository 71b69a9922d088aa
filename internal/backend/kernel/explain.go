package kernel

import (
	"cmp"
	"errors"
	"runtime"
	"strconv"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/backend/acl"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/wire/ib"
)

// explainIBLogin gives a failed login by IB CM its hint.
func explainIBLogin(err error) error {
	if rej, ok := errors.AsType[*connection.RejectError](err); ok && rej.Reason == ib.RejectInvalidServiceID {
		return errcode.Wrap(errcode.Refused, err,
			"Compare service_id with `srpinit list -c`, or wait if the target is starting.")
	}
	if errors.Is(err, ibsrp.ErrNoSM) {
		return explainTimeout(err, errcode.CheckSM)
	}
	return explainTimeout(err, "`srpinit list` shows whether the subnet manager and the target's software answer.")
}

// explainRDMACMLogin gives a failed login to an IP address the hint for its fabric.
func (b *Backend) explainRDMACMLogin(r ibsrp.Request, err error) error {
	a := b.ports.Adapter(localport.ID(r.Port))
	switch {
	case a == nil || err == nil:
		return err
	case a.Transport() == localport.RoCE:
		return errcode.OnRoCE(err)
	case errors.Is(err, ibsrp.ErrIWARPReject):
		return b.explainIWARPRefusal(r, err, "")
	case errors.Is(err, ibsrp.ErrIWARPConnect):
		return b.explainIWARPRefusal(r, err, "Check the port, and that the target has iWARP on that interface. "+
			"For a target without iWARP, use --frontend nbd. Some adapters report a refused login like this. ")
	}
	return explainTimeout(err, a.CheckPeerHint())
}

// explainIWARPRefusal names the usual causes after first, because the target's reason does not reach ib_srp.
func (b *Backend) explainIWARPRefusal(r ibsrp.Request, err error, first string) error {
	initiator, _, _ := r.Identity.PortIDs(r.Target) // the login has checked the class
	return errcode.Wrap(errcode.Refused, err, first+"The target's log may say why. Check id_ext and ioc_guid, that its "+
		"port is enabled, and that its ACL has this initiator."+acl.HintLines(initiator, b.Origin(r)))
}

// explainTimeout gives a timeout on InfiniBand a hint. A missing path keeps its own.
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
	parameter := int(sysfs.At(b.driver.Root, "sys/module/ib_srp/parameters").Number("ch_count"))
	cpus := runtime.NumCPU()
	return cmp.Or(r.Options["ch_count"], parameter, cpus)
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

// warnOfTwin warns if another session has the same path as s.
func (b *Backend) warnOfTwin(s ibsrp.Session) {
	others, _ := b.driver.Sessions() // only for a warning
	for _, other := range others {
		if other.Name != s.Name && other.Port == s.Port && other.IOCGUID == s.IOCGUID && other.IDExt == s.IDExt &&
			other.Address() == s.Address() {
			b.log.Warn().Str("path", s.Name).Str("other", other.Name).
				Msg("this path is now attached twice, once under another initiator ID; " +
					"to use the ID of srp_daemon -n, give --initiator-ext target-guid")
		}
	}
}
