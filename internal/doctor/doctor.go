// Package doctor checks each step between this machine and a target's disks, and says which one fails.
//
// It disturbs no session. Package identity beneath it predicts the initiator's names, and package probe tries a login.
package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/ioc"
)

// Case is one target as a login would be given it.
type Case struct {
	// Name is that in the config file, if it comes from there.
	Name string
	// Addresses is Paths as the user wrote them.
	Addresses []string
	Paths     []config.Target
	Options   resolve.Options
	Frontend  backend.Frontend
}

// Exam says what [Run] examines.
type Exam struct {
	Cases []Case
	// Local adds the local ports, the fabric and the attached sessions.
	Local bool
	// Login lets it load modules, log in through the kernel where no session has the same IDs, and log out again.
	Login bool
}

// doctor is what the checkups of one exam share.
type doctor struct {
	*attach.Host
	login bool
	// attached is the sessions as they were at the start, and unseen says why there may be more.
	attached []backend.Attachment
	unseen   error
	// scan runs once.
	scan func() ([]ioc.Target, []error)
	// kernel is held while a checkup has a session there, which another would take for a live one.
	kernel sync.Mutex
}

// Run returns a checkup for each path of each case, after those of the machine. It disturbs no session.
func Run(ctx context.Context, h *attach.Host, e Exam) []Checkup {
	d := &doctor{Host: h, login: e.Login}
	d.scan = sync.OnceValues(func() ([]ioc.Target, []error) { return h.Resolver.SharedScan(ctx) })
	d.attached, d.unseen = h.Checked(ctx)
	var jobs []func() []Checkup
	if e.Local {
		jobs = append(jobs, func() []Checkup { return d.machine(ctx) })
	}
	for _, c := range e.Cases {
		c.Options.PreferUDP = c.Frontend.IsAuto()
		for i, t := range d.pinGUID(ctx, c) {
			v := &visit{doctor: d, Case: c, target: t, Checkup: Checkup{Subject: c.Addresses[i]}}
			if c.Name != "" && c.Name != v.Subject {
				v.Subject = c.Name + " at " + v.Subject
			}
			jobs = append(jobs, func() []Checkup { return []Checkup{v.run(ctx)} })
		}
	}
	return slices.Concat(fanout.Map(resolve.ParallelHosts, jobs, func(job func() []Checkup) []Checkup { return job() })...)
}

// pinGUID gives each path of srpinit's own the GUID that it has when all are named together.
func (d *doctor) pinGUID(ctx context.Context, c Case) []config.Target {
	paths := slices.Clone(c.Paths)
	if len(paths) == 1 || d.Config.Identity.GUID != 0 {
		return paths
	}
	var links []localport.Link
	var ours []*config.Target
	for i, t := range paths {
		if !d.UsesKernel(ctx, t, c.Frontend) {
			l, _ := d.linkTo(ctx, t) // its checkup reports that
			links = append(links, l)
			if !l.Peer.IsLoopback() && t.InitiatorGUID == 0 && !d.User.UsesVerbs(ctx, t, c.Options) {
				ours = append(ours, &paths[i])
			}
		}
	}
	guid := d.User.FirstGUID(links)
	for _, t := range ours {
		t.InitiatorGUID = guid
	}
	return paths
}

// machine examines what no TARGET names.
func (d *doctor) machine(ctx context.Context) (checkups []Checkup) {
	add := func(subject string, examine func(c *Checkup)) {
		c := Checkup{Subject: subject}
		examine(&c)
		checkups = append(checkups, c)
	}
	fabric := d.Ports.Fabric(ctx)
	if len(fabric) > 0 {
		add("InfiniBand", func(c *Checkup) { d.infiniBand(ctx, c, fabric) })
	}
	for _, transport := range []localport.Transport{localport.RoCE, localport.RoCEv1, localport.IWARP} {
		ports := slices.DeleteFunc(d.Ports.Allowed(), func(a localport.Adapter) bool { return a.Transport() != transport })
		if len(ports) > 0 {
			add("the kernel's "+string(transport), func(c *Checkup) { d.onEthernet(ctx, c, ports) })
		}
	}
	if d.Ports.CheckVerbs() == nil && len(d.Ports.Allowed()) > 0 {
		add("userspace sessions on adapters", d.userVerbs)
	}
	if own := d.Ports.Interfaces(); len(own) > 0 || len(checkups) == 0 {
		needed := len(checkups) == 0
		add("Ethernet", func(c *Checkup) { d.ethernet(c, own, needed) })
	}
	for _, a := range d.attached {
		subject := fmt.Sprintf("%s on %s to %s", a.Name, a.Port, cmp.Or(a.Address, "controller "+a.IOCGUID.String()))
		add(subject, func(c *Checkup) { c.inspect(a, nil) })
	}
	var disks Checkup
	d.checkDisks(ctx, &disks, d.attached)
	if len(disks.Steps) > 0 {
		add("the disks", func(c *Checkup) { c.Steps = disks.Steps })
	}
	if d.unseen != nil {
		add("the sessions", func(c *Checkup) { c.fail(StepLogin, d.unseen) })
	}
	return checkups
}

func (d *doctor) infiniBand(ctx context.Context, c *Checkup, ports []ioc.Port) {
	c.walk(
		func() { d.kernelModules(ctx, c) },
		func() { ports = c.cabled(ports) },
		func() { ports = d.managed(ctx, c, ports, true) },
		func() { c.members(ports, 0) },
		func() {
			targets, failures := d.scan()
			for _, err := range failures {
				if _, hides := errors.AsType[*ioc.ScanError](err); hides { // a fabric without targets is sound
					c.fail(StepDM, err)
				}
			}
			c.pass(StepDM, "a scan finds %d paths to SRP services", len(targets))
		},
		func() { d.unnamed(c) })
}

// unnamed says what the rules make of the fabric's services.
func (d *doctor) unnamed(c *Checkup) {
	targets, _ := d.scan()
	if len(d.Config.Rules) == 0 {
		c.skip(StepRules, "there are none, so only named targets are attached")
		return
	}
	allowed := 0
	for _, t := range targets {
		if (resolve.Options{Rules: d.Config.Rules, Fabric: true}).Admits(t) == nil {
			allowed++
		}
	}
	c.pass(StepRules, "the rules allow %d of the %d paths that the config file does not name", allowed, len(targets))
}

// onEthernet checks the kernel's ports that are not on InfiniBand.
func (d *doctor) onEthernet(ctx context.Context, c *Checkup, adapters []localport.Adapter) {
	var ports []ioc.Port
	for _, a := range adapters {
		ports = append(ports, ioc.Port{Name: a.String(), Err: a.Err()})
	}
	c.walk(func() { d.kernelModules(ctx, c) }, func() { c.cabled(ports) })
}

// ethernet lists the interfaces for srpinit's own RoCE. It fails only if the machine has no other way to a target.
func (d *doctor) ethernet(c *Checkup, own []localport.Interface, needed bool) {
	for _, i := range own {
		if driver := d.Ports.MissingDriver(i.Addr); driver != nil {
			c.skip(StepModules, "%v is not loaded; a login will load it, and use the kernel", driver)
		}
	}
	for _, i := range own {
		if i.Up {
			c.pass(StepLink, "%s is up with MTU %d", i.Name, i.MTU)
		} else {
			c.skip(StepLink, "%s is down", i.Name)
		}
	}
	switch {
	case len(own) == 0:
		c.fail(StepLink, d.Ports.NoPortError())
	case needed && !slices.ContainsFunc(own, func(i localport.Interface) bool { return i.Up }):
		c.fail(StepLink, errLinkDown(own[0]))
	}
}

func errLinkDown(i localport.Interface) error {
	return errcode.Wrap(errcode.Failed, fmt.Errorf("%s is down", i.Name),
		"Check the cable and the switch port; `ip link` shows the state.")
}
