package localport

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
)

// ID names a port of an RDMA adapter.
type ID struct {
	Device string
	Number int
}

// Adapter is an RDMA port that the kernel owns.
type Adapter struct {
	umad.Info
	root string
}

// ID returns the port's name.
func (a *Adapter) ID() ID { return ID{a.Device, a.Number} }

// InPartition reports whether the port is a full or a limited member of key's partition.
func (a *Adapter) InPartition(key mad.PKey) bool {
	return slices.ContainsFunc(a.PKeys, func(own mad.PKey) bool { return own.Partition() == key.Partition() })
}

// Check fails unless the port is active.
func (a *Adapter) Check() error {
	if err := a.Err(); err != nil {
		return fmt.Errorf("%v: %w", a, err)
	}
	return nil
}

func (a *Adapter) has(local netip.Addr) bool {
	for addr := range a.addrs {
		if addr == local.WithZone("") {
			return true
		}
	}
	return false
}

// Adapters returns all the kernel's ports, whatever --via says.
func (p *Ports) Adapters() []Adapter { return (*p.adapters.Load())() }

// forgetAdapters makes the next use read the ports again.
func (p *Ports) forgetAdapters() { p.adapters.Store(new(sync.OnceValue(p.readAdapters))) }

// Allowed returns the kernel's ports that --via allows.
func (p *Ports) Allowed() (allowed []Adapter) {
	for _, a := range p.Adapters() {
		if p.Allows(a.ID()) {
			allowed = append(allowed, a)
		}
	}
	return allowed
}

// Adapter returns one of the kernel's ports, or nil.
func (p *Ports) Adapter(id ID) *Adapter {
	for _, a := range p.Adapters() {
		if a.ID() == id {
			return &a
		}
	}
	return nil
}

// Owner returns the port that has a local address, or nil if the kernel has no RDMA there.
func (p *Ports) Owner(local netip.Addr) *Adapter {
	for _, a := range p.Adapters() {
		if p.via.names(a.ID()) && a.has(local) {
			return &a
		}
	}
	return nil
}

func (p *Ports) readAdapters() []Adapter {
	ports, err := umad.Ports(p.env.Root)
	if err != nil {
		p.env.Log.Warn().Err(err).Msg("cannot read an RDMA port")
	}
	return p.newAdapters(ports)
}

func (p *Ports) newAdapters(ports []umad.Info) (adapters []Adapter) {
	for _, info := range ports {
		adapters = append(adapters, Adapter{info, p.env.Root})
	}
	return adapters
}

// ipoibAddresses finds a port's interfaces by their 20-byte link addresses, which end in its GUID.
func ipoibAddresses(port mad.GUID) (addrs []netip.Addr) {
	interfaces, _ := net.Interfaces() // without them, the port has no address
	for _, i := range interfaces {
		if len(i.HardwareAddr) != 20 || mad.GID(i.HardwareAddr[4:]).GUID() != port {
			continue
		}
		prefixes, _ := i.Addrs()
		for _, text := range prefixes {
			if prefix, err := netip.ParsePrefix(text.String()); err == nil {
				addrs = append(addrs, prefix.Addr())
			}
		}
	}
	return addrs
}

// UseMADs opens the adapter of a link, and calls use with an engine that sends from the link's local address.
// Each call opens the device anew, because an absent host holds a descriptor up.
func (p *Ports) UseMADs(ctx context.Context, l Link, use func(*mad.Engine)) error {
	device, err := p.openUmad(ctx, l.Adapter.Info, l.Local.As16())
	if err != nil {
		return err
	}
	mads := p.newEngine(device, mad.Addr{GID: l.Local.As16()})
	defer logCounters(p.env.Log, l.Adapter.String(), mads)
	defer mads.Close()
	use(mads)
	return nil
}

// openUmad opens an adapter's port, and loads ib_umad if need be.
func (p *Ports) openUmad(ctx context.Context, info umad.Info, source mad.GID) (Device, error) {
	port, err := p.env.OpenPort(info, source)
	if errors.Is(err, umad.ErrNoDevice) && p.env.LoadModule != nil {
		if failure := p.loadUmad(ctx); failure != nil {
			return nil, fmt.Errorf("%w: %w", err, failure)
		}
		port, err = p.env.OpenPort(info, source)
	}
	err = errcode.NeedsRoot(err)
	if errors.Is(err, fs.ErrPermission) && p.CheckVerbs() == nil {
		err = errcode.AddHint(err, "A userspace login needs none if its TARGET states the IDs, as an add_target line does.")
	}
	return port, err
}

// loadUmad loads ib_umad. It tries only once, because a watch asks again and again.
func (p *Ports) loadUmad(ctx context.Context) error {
	p.umadModule.Do(func() { p.umadModule.err = p.env.LoadModule(ctx, "ib_umad") })
	return p.umadModule.err
}

func (p *Ports) newEngine(port mad.Port, local mad.Addr) *mad.Engine {
	mads := mad.New(port, p.cfg.MAD)
	p.env.Trace.Record(mads, local)
	return mads
}
