package resolve

import (
	"context"
	"errors"
	"slices"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/sa"
	"github.com/srpinit/srpinit/mad/umad"
)

// Scan discovers the targets of every active InfiniBand port that --via allows.
// There is at least one target or one failure.
func (r *Resolver) Scan(ctx context.Context) (targets []ioc.Target, failures []error) {
	ports := r.ports.Fabric(ctx)
	if len(ports) == 0 {
		return nil, []error{r.ports.NoFabricError()}
	}
	up := filter(ports, func(p ioc.Port) bool { return !errors.Is(p.Err, umad.ErrDown) })
	if len(up) > 0 {
		ports = up // an adapter's second port often has no cable
	}
	targets, errs := ioc.NewAgent(func() []ioc.Port { return ports }, r.cfg.Discovery).Scan(ctx)
	for _, err := range errs {
		failures = append(failures, explainScanError(err))
	}
	if len(targets) == 0 && len(failures) == 0 {
		failures = append(failures, errcode.Wrap(errcode.NotFound, errors.New("no port on the fabric lists an SRP service"),
			"Check that the targets are up, and that the subnet manager puts them in a partition with this machine."))
	}
	return targets, failures
}

// Watch reports targets as they come and go, and failures as they begin, until ctx ends.
// It fails at once if there is no port, or none that waiting could make usable.
func (r *Resolver) Watch(ctx context.Context, changed func(ioc.Event), failed func(error)) error {
	local := r.ports.Watch()
	defer local.Close()
	ports := local.Current(ctx)
	if len(ports) == 0 {
		return r.ports.NoFabricError()
	}
	if !slices.ContainsFunc(ports, localport.Awaitable) {
		return &ioc.ScanError{Port: ports[0].Name, Err: ports[0].Err}
	}
	agent := ioc.NewAgent(func() []ioc.Port { return local.Current(ctx) }, r.cfg.Discovery)
	agent.Watch(ctx, func(e ioc.Event) {
		if e.Kind == ioc.Failed {
			failed(explainScanError(e.Err))
		} else {
			changed(e)
		}
	})
	return nil
}

func explainScanError(err *ioc.ScanError) error {
	if err.Addr.GID == (mad.GID{}) {
		return errcode.OnTimeout(err, errcode.CheckSM)
	}
	if errors.Is(err, ioc.ErrUnsupported) {
		return errcode.Wrap(errcode.NotFound, err, "If a target does run there, name it by its add_target line.")
	}
	return errcode.OnTimeout(err,
		"The subnet manager lists that port as a target, so check the target software on that host.")
}

// PathRecord asks the subnet manager for the path from a local port to an address.
func (r *Resolver) PathRecord(ctx context.Context, from ioc.Port, to mad.Addr) (sa.PathRecord, error) {
	return sa.New(from.MADs, from.SM, r.cfg.Discovery.SA).Path(ctx,
		sa.PathRecord{SGID: from.GID, DGID: to.GID, PKey: to.PKey})
}
