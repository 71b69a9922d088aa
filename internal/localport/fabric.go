package localport

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport/simport"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
)

// fabricPort is an InfiniBand port that has been opened. Either umad or sim is set.
type fabricPort struct {
	mads    *mad.Engine
	umad    Device
	sim     *simport.Port
	reports bool // it receives the subnet manager's traps
}

// HasInfiniBand reports whether --via allows a real InfiniBand port, in whatever state.
func (p *Ports) HasInfiniBand() bool {
	return slices.ContainsFunc(p.Adapters(), func(a Adapter) bool { return !a.RoCE && p.Allows(a.ID()) })
}

// HasFabric reports whether there is a real or a simulated InfiniBand port to scan.
func (p *Ports) HasFabric() bool { return p.via.Sim != 0 || p.HasInfiniBand() }

// NoFabricError says why there is no InfiniBand port to scan.
func (p *Ports) NoFabricError() error {
	next := "On RoCE, name the target's host."
	switch adapters := p.Adapters(); {
	case p.via.IsSet():
		return errcode.Wrap(errcode.BadInput, fmt.Errorf("via: %s is not an InfiniBand port", p.cfg.Via), next)
	case len(adapters) > 0:
		if adapters[0].IsIWARP() {
			next = errcode.StateIDs
		}
		return errcode.Wrap(errcode.NotFound,
			fmt.Errorf("this machine has no InfiniBand port: %v is %s, which has no fabric to scan", adapters[0].Info,
				adapters[0].Transport()), next)
	default:
		return errcode.Wrap(errcode.NotFound, errors.New("this machine has no InfiniBand adapter"),
			"If it should, load the adapter's driver, such as mlx5_ib. "+next)
	}
}

// Fabric returns the InfiniBand ports that --via allows. It reads their state afresh, and opens those that are active.
func (p *Ports) Fabric(ctx context.Context) []ioc.Port { return p.readFabric(ctx, false) }

// readFabric is Fabric. For a watch, it also asks for traps and shares what it has read with the process.
func (p *Ports) readFabric(ctx context.Context, watch bool) (ports []ioc.Port) {
	if p.via.Sim != 0 {
		return []ioc.Port{p.openSim(ctx)}
	}
	infos, err := umad.Ports(p.env.Root)
	if watch {
		p.env.Shared.watched.Store(&infos)
	}
	if err != nil {
		ports = append(ports, ioc.Port{Name: "the local ports", Err: err})
	}
	for _, info := range infos {
		if !info.RoCE && p.Allows(ID{info.Device, info.Number}) {
			ports = append(ports, p.openFabric(ctx, info, watch))
		}
	}
	return ports
}

// Open opens one InfiniBand port. The result's Err says why it cannot be used.
func (p *Ports) Open(ctx context.Context, a *Adapter) ioc.Port {
	return p.openFabric(ctx, a.Info, false)
}

func (p *Ports) openFabric(ctx context.Context, info umad.Info, watch bool) ioc.Port {
	port := ioc.Port{Name: info.String(), Err: info.Err(), LID: info.LID, GID: info.GID, SM: info.SM, PKeys: info.PKeys}
	if port.Err != nil {
		return port
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	open := p.fabric[port.Name]
	if open != nil && open.mads.Err() != nil { // the adapter has been removed, and is back
		_ = open.mads.Close()
		delete(p.fabric, port.Name)
		open = nil
	}
	if open == nil {
		device, err := p.openUmad(ctx, info, mad.GID{})
		if err != nil {
			port.Err = err
			return port
		}
		open = &fabricPort{mads: p.newEngine(device, mad.Addr{LID: info.LID}), umad: device}
		p.fabric[port.Name] = open
		if watch {
			open.reports = p.claimTraps(device, port.Name)
		}
	}
	open.umad.SetPKeys(info.PKeys)
	port.MADs, port.Reports = open.mads, open.reports
	return port
}

// claimTraps asks for the subnet manager's reports on a port, and reports whether they will come.
func (p *Ports) claimTraps(device Device, name string) bool {
	if err := device.Claim(ib.ClassSA, ib.VersionSA, ib.MethodReport); err != nil {
		p.env.Log.Warn().Str("port", name).
			Msg("another program receives this port's traps, so only rescans will show changes")
		return false
	}
	return true
}

// openSim opens the port of the simulated subnet that --via names.
func (p *Ports) openSim(ctx context.Context) ioc.Port {
	lid, subnet := p.via.Sim, os.Getenv(simport.SubnetVariable)
	port := ioc.Port{
		Name: fmt.Sprintf("sim:%d", lid), LID: lid, GID: simport.GID(lid), SM: simport.SM,
		PKeys: []mad.PKey{ib.DefaultPKey}, Reports: true,
	}
	if subnet == "" {
		err := errors.New(simport.SubnetVariable + " is not set")
		port.Err = errcode.Wrap(errcode.BadInput, err, "The simulated subnet exists only inside iblab.")
		return port
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	open := p.fabric[port.Name]
	if open == nil {
		sim, err := simport.Open(subnet, lid)
		if errors.Is(err, syscall.EADDRINUSE) {
			err = errcode.Wrap(errcode.InUse, err, "One program at a time can use a simulated LID.")
		}
		if err != nil {
			port.Err = err
			return port
		}
		open = &fabricPort{mads: p.newEngine(sim, mad.Addr{LID: lid}), sim: sim}
		p.fabric[port.Name] = open
	}
	port.MADs = open.mads
	if !open.sim.Bound(context.WithoutCancel(ctx), port.SM.LID) {
		port.Err = umad.ErrNoSM
	}
	return port
}

// Awaitable reports whether a port works, or only lacks a cable or a subnet manager.
func Awaitable(p ioc.Port) bool {
	return p.Err == nil || errors.Is(p.Err, umad.ErrDown) || errors.Is(p.Err, umad.ErrNoSM)
}
