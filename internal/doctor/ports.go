package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/sa"
	"github.com/srpinit/srpinit/mad/umad"
)

func (d *doctor) kernelModules(ctx context.Context, c *Checkup) {
	if d.Ports.Via().Sim != 0 {
		c.skip(StepModules, "the simulated subnet needs none")
		return
	}
	for _, m := range []struct{ name, provides string }{
		{"ib_srp", "sys/class/infiniband_srp"},
		{"sd_mod", "sys/class/scsi_disk"},
	} {
		if d.login && !sysfs.At(d.Driver.Root).Has(m.provides) {
			if err := d.Driver.Load(ctx, m.name); err != nil {
				c.fail(StepModules, errcode.Wrap(errcode.Failed, err,
					"Run it as root, with the modules of the running kernel installed."))
			}
		}
		d.module(c, m.name, m.provides, "")
	}
}

// module checks for a module, and loads nothing.
// One that is not loaded fails only if the kernel's index of modules is there, and lacks it.
func (d *doctor) module(c *Checkup, name, provides, otherwise string) {
	root := sysfs.At(d.Driver.Root)
	if root.Has(provides) {
		c.pass(StepModules, "%s is loaded", name)
		return
	}
	release := root.Text("proc/sys/kernel/osrelease")
	index := root.Text("lib/modules/" + release + "/modules.dep")
	if index != "" && !strings.Contains(index, "/"+name+".ko") {
		c.fail(StepModules, errcode.Wrap(errcode.Failed, fmt.Errorf("the kernel %s has no module %s", release, name),
			"Install the package that has this kernel's extra modules."+otherwise))
	}
	c.skip(StepModules, "%s is not loaded; a login will load it", name)
}

// cabled returns the ports that have a link. One will do, as an adapter's second port often has no cable.
func (c *Checkup) cabled(ports []ioc.Port) (up []ioc.Port) {
	for _, p := range ports {
		if errors.Is(p.Err, umad.ErrDown) {
			c.skip(StepLink, "%s is down", p.Name)
		} else {
			c.pass(StepLink, "%s is up", p.Name)
			up = append(up, p)
		}
	}
	if len(up) == 0 {
		c.fail(StepLink, fmt.Errorf("%s: %w", ports[0].Name, ports[0].Err))
	}
	return up
}

// managed returns the ports whose subnet manager answers. One will do, unless all are required.
func (d *doctor) managed(ctx context.Context, c *Checkup, ports []ioc.Port, all bool) (active []ioc.Port) {
	var first error
	for _, p := range ports {
		err := p.Err
		if err == nil {
			_, err = sa.New(p.MADs, p.SM, d.Config.Discovery.SA).ClassPortInfo(ctx)
			if err != nil {
				err = errcode.OnTimeout(fmt.Errorf("ask the subnet manager: %w", err), errcode.CheckSM)
			}
		}
		if err != nil {
			if first == nil {
				first = fmt.Errorf("%s: %w", p.Name, err)
			}
			c.skip(StepSM, "%s: %v", p.Name, err)
		} else {
			c.pass(StepSM, "%v answers %s, which has LID %d", p.SM, p.Name, p.LID)
			active = append(active, p)
		}
	}
	switch {
	case len(active) > 0 && !all:
	case errors.Is(first, umad.ErrNoDevice):
		c.fail(StepModules, first)
	default:
		c.fail(StepSM, first)
	}
	return active
}

// members returns the ports in a partition, or in any if key is zero.
func (c *Checkup) members(ports []ioc.Port, key mad.PKey) (in []ioc.Port) {
	var tables []string
	for _, p := range ports {
		var keys []string
		for _, own := range p.PKeys {
			if own.Partition() != 0 {
				keys = append(keys, fmt.Sprintf("%04x", uint16(own)))
			}
		}
		tables = append(tables, p.Name+" has "+cmp.Or(list(keys), "none"))
		member := slices.ContainsFunc(p.PKeys, func(own mad.PKey) bool { return own.Partition() == key.Partition() })
		if key == 0 && len(keys) > 0 || key != 0 && member {
			in = append(in, p)
		}
	}
	c.pass(StepPKey, "%s", strings.Join(tables, "; "))
	if len(in) == 0 {
		c.fail(StepPKey, errcode.Wrap(errcode.NotFound, fmt.Errorf("no local port is in partition %04x: %s",
			uint16(cmp.Or(key, ib.DefaultPKey)), strings.Join(tables, "; ")),
			"Check the P_Key, and the subnet manager's partitions."))
	}
	return in
}

// reachable returns the ports that have a path to a target's.
func (d *doctor) reachable(ctx context.Context, c *Checkup, ports []ioc.Port, to mad.Addr) (connected []ioc.Port) {
	var first error
	for _, p := range ports {
		path, err := sa.New(p.MADs, p.SM, d.Config.Discovery.SA).Path(ctx,
			sa.PathRecord{SGID: p.GID, DGID: to.GID, PKey: to.PKey})
		if errors.Is(err, sa.ErrNoRecords) {
			err = fmt.Errorf("%w in partition %04x", ibsrp.ErrNoPath, uint16(to.PKey))
		}
		if err != nil {
			failure := fmt.Errorf("%s: %w", p.Name, err)
			if !errors.Is(err, ibsrp.ErrNoPath) {
				failure = errcode.OnTimeout(failure, errcode.CheckSM)
			}
			first = cmp.Or(first, failure)
			c.skip(StepPath, "%s: %v", p.Name, err)
		} else {
			c.pass(StepPath, "%s reaches LID %d", p.Name, path.DLID)
			connected = append(connected, p)
		}
	}
	if len(connected) == 0 {
		c.fail(StepPath, first)
	}
	return connected
}
