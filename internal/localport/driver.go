package localport

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/kmod"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

// A card's RDMA driver may take UDP port 4791 for the hardware when it loads, and srpinit's own RoCE is then deaf.
// So an address has no adapter only once no driver can still give it one.

// Our choices.
const (
	// moduleTime is how long a module that another program is loading may take. A card's firmware is slow.
	moduleTime = 30 * time.Second
	// adapterTime is how long a driver that has loaded may take to add its adapter.
	adapterTime = 5 * time.Second
	// clientTime is how long the kernel may then take to offer that adapter to its other modules.
	clientTime = 2 * time.Second
	// addressTime is how long the kernel may take to put a new address into a GID table.
	addressTime = 300 * time.Millisecond
	pollTime    = 50 * time.Millisecond
)

// driverLoad is this command's attempt to load a driver.
type driverLoad struct {
	ended time.Time
	err   error
}

func (p *Ports) loadOf(d Driver) driverLoad {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.loads[d.Module]
}

func (p *Ports) moduleDir(d Driver) *sysfs.Dir { return sysfs.At(p.env.Root, "sys/module", d.Module) }

// isMissing reports whether d is not loaded, and may be at any time.
func (p *Ports) isMissing(d Driver) bool {
	return !p.moduleDir(d).Has("") && !kmod.Blacklisted(p.env.Root, d.Module)
}

// isInUse reports whether srpinit's own RoCE runs on any of d's cards, so that to load d could cut a session off.
func (p *Ports) isInUse(d Driver) bool {
	return !d.IWARP && slices.ContainsFunc(p.ownEndpoints(), func(local netip.Addr) bool {
		return slices.ContainsFunc(p.driversAt(local), func(other Driver) bool { return other.Module == d.Module })
	})
}

// awaitsLogin reports whether a login would load d, or lacks only the permission.
func (p *Ports) awaitsLogin(d Driver) bool {
	load := p.loadOf(d)
	return p.isMissing(d) && !p.isInUse(d) && (load.ended.IsZero() || errors.Is(load.err, fs.ErrPermission))
}

// MissingDriver returns the driver that a login from a local address would load, or nil.
func (p *Ports) MissingDriver(local netip.Addr) *Driver {
	for _, d := range p.driversAt(local) {
		if p.awaitsLogin(d) {
			return &d
		}
	}
	return nil
}

// isStarting reports whether d has been loaded so lately that it may still add an adapter.
// sysfs dates a directory by the first look at it, so all commands together wait only once.
func (p *Ports) isStarting(d Driver) bool {
	recent := func(at time.Time) bool { return time.Since(at) >= 0 && time.Since(at) < adapterTime }
	isNew := func(path string) bool {
		info, err := os.Stat(path)
		return err == nil && recent(info.ModTime())
	}
	module := p.moduleDir(d)
	if !module.Has("") || p.hasAdapter(d.Interface) {
		return false
	}
	return recent(p.loadOf(d).ended) || isNew(module.Path) || isNew(d.function)
}

func (p *Ports) hasAdapter(card string) bool {
	return netDir(p.env.Root, card).Has("device/infiniband")
}

// mayGetAddress reports whether a card has a RoCE port, whose GID table follows the addresses a moment later.
func (p *Ports) mayGetAddress(card string) bool {
	devices := netDir(p.env.Root, card).List("device/infiniband", "*")
	return slices.ContainsFunc(p.Adapters(), func(a Adapter) bool {
		return slices.Contains(devices, a.Device) && a.RoCE && a.GID.GUID() != 0
	})
}

// findAdapter gives l its Adapter, or else its Missing driver, or neither. It waits for a driver that is starting.
func (p *Ports) findAdapter(ctx context.Context, l *Link) error {
	l.Adapter = p.Owner(l.Local)
	if l.Adapter != nil {
		return nil
	}
	cards, drivers := p.cardsAt(l.Local), p.driversAt(l.Local)
	if len(drivers) == 0 && !slices.ContainsFunc(cards, p.hasAdapter) {
		return nil
	}
	isLoading := func(d Driver) bool { return p.moduleDir(d).Text("initstate") == "coming" }
	began := time.Now()
	for settled := began; ; ctxtime.Sleep(ctx, pollTime) {
		// The drivers are judged before the ports are read, or an adapter could appear in between.
		missing := slices.IndexFunc(drivers, p.awaitsLogin)
		busy := slices.IndexFunc(drivers, func(d Driver) bool { return isLoading(d) || p.isStarting(d) })
		p.forgetAdapters()
		l.Adapter = p.Owner(l.Local)
		switch {
		case l.Adapter != nil:
			l.Adapter.awaitClients(ctx)
			return nil
		case busy >= 0 && (ctx.Err() != nil || time.Since(began) > moduleTime):
			l.Missing = &drivers[busy]
			return errcode.Wrap(errcode.TimedOut, fmt.Errorf("%v is still starting", l.Missing), "dmesg may say why.")
		case busy >= 0:
			settled = time.Now()
		case missing >= 0:
			l.Missing = &drivers[missing]
			return nil
		case time.Since(settled) > addressTime || ctx.Err() != nil || !slices.ContainsFunc(cards, p.mayGetAddress):
			return nil
		}
	}
}

// awaitClients waits until ib_srp and ib_umad, if they are loaded, have taken up a new port. sysfs shows it sooner.
func (a *Adapter) awaitClients(ctx context.Context) {
	srp, mads := sysfs.At(a.root, "sys/class/infiniband_srp"), sysfs.At(a.root, "sys/class/infiniband_mad")
	isOurs := func(name string) bool { return mads.Text(name+"/ibdev") == a.Device }
	for began := time.Now(); time.Since(began) < clientTime && ctx.Err() == nil; ctxtime.Sleep(ctx, pollTime) {
		hasSRP := !srp.Has("") || srp.Has(fmt.Sprintf("srp-%s-%d", a.Device, a.Number))
		hasMADs := !mads.Has("") || a.IsIWARP() || slices.ContainsFunc(mads.List("", "umad*"), isOurs)
		if hasSRP && hasMADs {
			return
		}
	}
}

// LoadDriver loads the Missing driver of a link, unless that has been tried. The next [Ports.Route] shows the outcome.
func (p *Ports) LoadDriver(ctx context.Context, d Driver) {
	p.loading.Lock()
	defer p.loading.Unlock()
	if p.env.LoadModule == nil || !p.loadOf(d).ended.IsZero() {
		return
	}
	p.env.Log.Info().Str("module", d.Module).Str("interface", d.Interface).Msg("loading the RDMA driver")
	err := p.env.LoadModule(ctx, d.Module)
	if err != nil && ctx.Err() != nil {
		return
	}
	if err != nil && !errors.Is(err, fs.ErrPermission) {
		p.env.Log.Warn().Err(err).Str("interface", d.Interface).Msg("going on without the RDMA driver")
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.loads[d.Module] = driverLoad{time.Now(), err}
}

func (d Driver) String() string { return fmt.Sprintf("%s's RDMA driver %s", d.Interface, d.Module) }

// NoAdapterError says why a link has no adapter.
func (p *Ports) NoAdapterError(l Link) error {
	if d := l.Missing; d != nil {
		err := fmt.Errorf("%v is not loaded", d)
		if failure := p.loadOf(*d).err; failure != nil {
			return errcode.Wrap(errcode.Failed, fmt.Errorf("%w: %w", err, failure),
				"The kernel's RDMA ports and sessions need root. Run it as root, or add --socket PATH.")
		}
		return errcode.Wrap(errcode.NotFound, err,
			"A login loads it, and uses the kernel's adapter. To load it now, run as root: modprobe "+d.Module)
	}
	const otherwise = ", or use --frontend nbd."
	err := fmt.Errorf("the kernel has no RDMA adapter on %v", l.Local)
	next := "Load the adapter's driver, add soft RoCE with `rdma link add rxe0 type rxe netdev IFACE`"
	for _, d := range p.driversAt(l.Local) {
		switch {
		case p.moduleDir(d).Has(""):
			next = fmt.Sprintf("Switch RDMA on in the settings of %s's card, for which %s adds none", d.Interface, d.Module)
		case !p.isMissing(d):
			next = fmt.Sprintf("Take %v off the blacklist", d)
		case p.isInUse(d):
			next = fmt.Sprintf("Log out of the userspace sessions that %v would cut off", d)
		}
	}
	return errcode.Wrap(errcode.NotFound, err, next+otherwise)
}

// CheckOwnRoCE returns the reason to doubt that srpinit's own RoCE works on a local address, or will go on working.
func (p *Ports) CheckOwnRoCE(local netip.Addr) error {
	if a := p.Owner(local); a != nil && a.Transport() == RoCE {
		err := fmt.Errorf("the adapter %v may take the packets of srpinit's own RoCE on %v", a, local)
		return p.AdviseVerbs(errcode.Wrap(errcode.Failed, err, "Use the kernel frontend, or switch the adapter's RoCE off."))
	}
	for _, d := range p.driversAt(local) {
		if !d.IWARP && p.isMissing(d) {
			err := fmt.Errorf("%v may cut off srpinit's own RoCE on %v when it is loaded", d, local)
			return errcode.Wrap(errcode.Failed, err, "Use the kernel frontend, or blacklist "+d.Module+".")
		}
	}
	return nil
}
