package attach

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"

	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/simport"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
)

// fabricPort is an InfiniBand port that has been opened.
type fabricPort struct {
	mads    *mad.Engine
	umad    PortDevice // one of these two
	sim     *simport.Port
	reports bool
}

// Scan discovers the targets of every active InfiniBand port that --via allows.
// There is at least one target or one failure.
func (h *Host) Scan(ctx context.Context) (targets []ioc.Target, failures []error) {
	ports := h.fabricPorts(ctx, false)
	if len(ports) == 0 {
		return nil, []error{h.errNoFabric()}
	}
	if up := slices.DeleteFunc(slices.Clone(ports), func(p ioc.Port) bool { return errors.Is(p.Err, umad.ErrDown) }); len(up) > 0 {
		ports = up // an adapter's second port often has no cable
	}
	targets, errs := ioc.NewAgent(func() []ioc.Port { return ports }, h.cfg.Discovery).Scan(ctx)
	for _, err := range errs {
		failures = append(failures, explainScanError(err))
	}
	if len(targets) == 0 && len(failures) == 0 {
		failures = append(failures, Fail(NotFound, errors.New("no port on the fabric lists an SRP service"),
			"Check that the targets are up, and that the subnet manager puts them in a partition with this machine."))
	}
	return targets, failures
}

// Watch reports targets as they come and go, and failures as they begin, until ctx ends.
// It fails at once if there is no port, or none that waiting could make usable.
func (h *Host) Watch(ctx context.Context, changed func(ioc.Event), failed func(error)) error {
	defer h.ports.watched.Store(nil)
	local := &portWatch{Host: h}
	ports := local.current(ctx)
	if len(ports) == 0 {
		return h.errNoFabric()
	}
	if !slices.ContainsFunc(ports, awaitable) {
		return &ioc.ScanError{Port: ports[0].Name, Err: ports[0].Err}
	}
	ioc.NewAgent(func() []ioc.Port { return local.current(ctx) }, h.cfg.Discovery).Watch(ctx, func(e ioc.Event) {
		if e.Kind == ioc.Failed {
			failed(explainScanError(e.Err))
		} else {
			changed(e)
		}
	})
	return nil
}

// awaitable reports whether a port works, or only lacks a cable or a subnet manager.
func awaitable(p ioc.Port) bool {
	return p.Err == nil || errors.Is(p.Err, umad.ErrDown) || errors.Is(p.Err, umad.ErrNoSM)
}

func explainScanError(err *ioc.ScanError) error {
	if err.Addr.GID == (mad.GID{}) {
		return onInfiniBand(err, checkSM)
	}
	if errors.Is(err, ioc.ErrUnsupported) {
		return Fail(NotFound, err, "If a target does run there, name it by its add_target line.")
	}
	return onInfiniBand(err, "The subnet manager lists that port as a target, so check the software behind it.")
}

func (h *Host) errNoFabric() error {
	const next = "On RoCE, name the target's host."
	switch adapters := h.adapters(); {
	case h.via != via{}:
		return Fail(BadInput, fmt.Errorf("--via %s is not an InfiniBand port", h.cfg.Via), next)
	case len(adapters) > 0:
		return Fail(NotFound, fmt.Errorf("this machine has no InfiniBand port: %v is RoCE, which has no fabric to scan", adapters[0].Info), next)
	default:
		return Fail(NotFound, errors.New("this machine has no InfiniBand adapter"),
			"If it should, load the adapter's driver, such as mlx5_ib. "+next)
	}
}

// fabricPorts reads the ports' state afresh, and opens those that are active.
func (h *Host) fabricPorts(ctx context.Context, watch bool) (ports []ioc.Port) {
	if h.via.sim != 0 {
		return []ioc.Port{h.simPort(ctx)}
	}
	infos, err := umad.Ports(h.driver.Root)
	if watch {
		h.ports.watched.Store(&infos)
	}
	if err != nil {
		ports = append(ports, ioc.Port{Name: "the local ports", Err: err})
	}
	for _, info := range infos {
		if !info.RoCE && h.allows(ibsrp.Port{Device: info.Device, Number: info.Number}) {
			ports = append(ports, h.umadPort(ctx, info, watch))
		}
	}
	return ports
}

func (h *Host) umadPort(ctx context.Context, info umad.Info, watch bool) ioc.Port {
	port := ioc.Port{Name: info.String(), Err: info.Err(), LID: info.LID, GID: info.GID, SM: info.SM, PKeys: info.PKeys}
	if port.Err != nil {
		return port
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	p := h.fabric[port.Name]
	if p != nil && p.mads.Err() != nil { // the adapter has been removed, and is back
		_ = p.mads.Close()
		delete(h.fabric, port.Name)
		p = nil
	}
	if p == nil {
		device, err := h.openUmad(ctx, info, mad.GID{})
		if port.Err = err; err != nil {
			return port
		}
		p = &fabricPort{mads: h.newEngine(device, mad.Addr{LID: info.LID}), umad: device}
		if h.fabric[port.Name] = p; watch {
			if p.reports = device.Claim(ib.ClassSA, ib.VersionSA, ib.MethodReport) == nil; !p.reports {
				h.log.Warn().Str("port", port.Name).Msg("another program receives this port's traps, so only rescans will show changes")
			}
		}
	}
	p.umad.SetPKeys(info.PKeys)
	port.MADs, port.Reports = p.mads, p.reports
	return port
}

func (h *Host) simPort(ctx context.Context) ioc.Port {
	lid, subnet := h.via.sim, os.Getenv(simport.SubnetVariable)
	port := ioc.Port{Name: fmt.Sprintf("sim:%d", lid), LID: lid, GID: simport.GID(lid), SM: simport.SM, PKeys: []mad.PKey{ib.DefaultPKey}, Reports: true}
	h.mu.Lock()
	defer h.mu.Unlock()
	p := h.fabric[port.Name]
	if subnet == "" {
		port.Err = Fail(BadInput, errors.New(simport.SubnetVariable+" is not set"), "The simulated subnet exists only inside iblab.")
		return port
	} else if p == nil {
		sim, err := simport.Open(subnet, lid)
		if port.Err = err; errors.Is(err, syscall.EADDRINUSE) {
			port.Err = Fail(InUse, err, "One program at a time can use a simulated LID.")
		}
		if err != nil {
			return port
		}
		p = &fabricPort{mads: h.newEngine(sim, mad.Addr{LID: lid}), sim: sim}
		h.fabric[port.Name] = p
	}
	if port.MADs = p.mads; !p.sim.Bound(context.WithoutCancel(ctx), port.SM.LID) {
		port.Err = umad.ErrNoSM
	}
	return port
}
