package disk

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// The ranks of paths. I/O uses only the lowest. If that is rankInactive, the target's answer says what to do.
const (
	rankOptimized uint32 = iota
	rankNonOptimized
	// rankBarred has refused a command that another path may take.
	rankBarred
	rankInactive
)

// Our choices.
const (
	// portGroupsLen is small, since Linux's target fills every buffer, and a look should need no large packets.
	portGroupsLen = 512
	// activationPause lets a path that was briefly lost return before its disk is moved.
	activationPause = time.Second
	// implicitPause lets a target finish its own change, in which all ports may be on standby for a while.
	implicitPause = 5 * time.Second
)

// access is what a path knows of its target port.
type access struct {
	// link is the one on which the path has last shown the disk.
	link *nexus.Link
	tpgs scsi.TPGS
	// known says that the unit has reported state for group.
	known     bool
	group     uint16
	state     scsi.AccessState
	preferred bool
}

func (a *access) rank() uint32 {
	switch {
	case !a.known:
		return rankOptimized
	case a.state == scsi.AccessNonOptimized:
		return rankNonOptimized
	case a.state == scsi.AccessOptimized:
		return rankOptimized
	}
	return rankInactive
}

// access reads the unit's state on the port in use. A unit that does not tell it has none.
func (u unit) access(ctx context.Context, tpgs scsi.TPGS, names names) (access, error) {
	port := scsi.ParseTargetPort(names)
	a := access{link: u.link, tpgs: tpgs, group: port.Group}
	if tpgs == 0 || !port.Grouped {
		return a, nil
	}
	var groups scsi.PortGroups
	err := u.reportWhole(ctx, scsi.ReportPortGroups, portGroupsLen, groups.Parse)
	if lost(err) || ctx.Err() != nil {
		return a, cmp.Or(err, context.Cause(ctx))
	}
	i := slices.IndexFunc(groups.Groups, func(g scsi.PortGroup) bool { return g.ID == port.Group })
	if err == nil && i >= 0 {
		a.known, a.state, a.preferred = true, groups.Groups[i].State, groups.Groups[i].Preferred
	}
	return a, nil
}

// setAccess records what the unit has reported.
func (p *Path) setAccess(a access) {
	p.changeAccess(func(now *access) uint32 {
		*now = a
		return a.rank()
	})
}

// noteNotReady records that the port has refused a command because of its state.
func (p *Path) noteNotReady(err error) {
	p.due.Store(int64(p.d.age() + recheckPause))
	p.changeAccess(func(now *access) uint32 {
		refusal, _ := errors.AsType[*CommandError](err)
		if refusal == nil {
			return rankInactive
		}
		if state, ok := refusal.access(); ok && (now.tpgs != 0 || now.link == nil) {
			now.known, now.state = true, state
		}
		return rankInactive
	})
}

// changeAccess stores the rank that change returns. A change of one port's state
// usually comes with that of others, and idle ones have no command to report it on.
func (p *Path) changeAccess(change func(*access) (rank uint32)) {
	d := p.d
	d.mu.Lock()
	was := p.access
	p.rank.Store(change(&p.access))
	news := was.known != p.access.known || was.state != p.access.state
	d.mu.Unlock()
	if !news {
		return
	}
	if was.known {
		d.recheckAllBut(p)
	}
	p.notify()
}

// noteBarred makes I/O prefer the other paths until the next check.
func (p *Path) noteBarred() {
	if rank := p.rank.Load(); rank < rankBarred && p.rank.CompareAndSwap(rank, rankBarred) {
		p.due.Store(int64(p.d.age() + recheckPause))
	}
}

// recheckAllBut makes the next request start a check of each path but one, which may be nil.
func (d *Disk) recheckAllBut(but *Path) {
	for _, p := range *d.paths.Load() {
		if p != but {
			p.due.Store(0)
		}
	}
}

func (d *Disk) hasReadyPath() bool { return slices.ContainsFunc(*d.paths.Load(), (*Path).ready) }

// standbyPort is a port that the disk could ask to become active.
type standbyPort struct {
	route
	access
}

// standbyPorts returns the preferred ones first. It returns none while the target is changing a state.
func (d *Disk) standbyPorts() (ports []standbyPort) {
	if !d.cfg.Activate || !d.multipath() {
		return nil
	}
	routes := d.routes()
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, rt := range routes {
		switch a := rt.path.access; {
		case !a.known || a.link != rt.link || rt.path.problem != nil:
		case a.state == scsi.AccessTransitioning:
			return nil
		case a.state != scsi.AccessStandby || a.tpgs&scsi.TPGSExplicit == 0:
		case a.preferred:
			ports = slices.Insert(ports, 0, standbyPort{rt, a})
		default:
			ports = append(ports, standbyPort{rt, a})
		}
	}
	return ports
}

// activate asks the target to make a port active, if none has been for long enough. It returns the target's refusal.
func (d *Disk) activate(ctx context.Context, inactiveFor time.Duration) (err error) {
	ports := d.standbyPorts()
	if len(ports) == 0 {
		return nil
	}
	pause := activationPause
	if ports[0].tpgs&scsi.TPGSImplicit != 0 && len(d.routes()) == len(*d.paths.Load()) {
		pause = implicitPause
	}
	d.mu.Lock()
	due := inactiveFor >= pause && time.Since(d.activated) >= pause
	if due {
		d.activated = time.Now()
	}
	d.mu.Unlock()
	if !due {
		return nil
	}
	defer d.recheckAllBut(nil)
	for _, port := range ports {
		err = port.activate(ctx)
		if err == nil {
			break
		}
	}
	return err
}

func (s standbyPort) activate(ctx context.Context) error {
	if err := s.path.identify(ctx, s.route.link); err != nil {
		return err
	}
	changes := scsi.AccessChanges{Changes: []scsi.AccessChange{{Group: s.group, State: scsi.AccessOptimized}}}
	list := changes.Append(nil)
	_, err := s.disk().execute(ctx, channel.Task{CDB: scsi.SetPortGroups(uint32(len(list))), Data: list, Out: true})
	return err
}
