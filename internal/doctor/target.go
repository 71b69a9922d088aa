package doctor

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
)

// visit is the checkup of one TARGET. Each step leaves what the next ones need.
type visit struct {
	*doctor
	Case
	Checkup
	target config.Target
	// inKernel and byVerbs are the two ways to use an adapter.
	inKernel, byVerbs bool
	// withoutSA says that the login needs no umad, and that this user has none.
	withoutSA bool

	link    localport.Link // zero if the TARGET has no IP address
	linkErr error
	ports   []ioc.Port // on InfiniBand, those that have passed so far
	// The plan is requests for the kernel, or paths of our own. gap says what is missing from it.
	requests []*kernel.Path
	paths    []backend.Path
	entries  []login.Target
	gap      error
	denied   []error
	drained  []error
	// inspected is the attached sessions that it has found.
	inspected []backend.Attachment
}

func (v *visit) run(ctx context.Context) Checkup {
	if v.login {
		v.inKernel = v.LoadAndChoose(ctx, v.target, v.Frontend)
	} else {
		v.inKernel = v.UsesKernel(ctx, v.target, v.Frontend)
	}
	v.byVerbs = !v.inKernel && v.User.UsesVerbs(ctx, v.target, v.Options)
	if v.target.Form != config.FormIOCGUID && (!v.onAdapter() || v.target.Port != 0) {
		v.link, v.linkErr = v.linkTo(ctx, v.target)
	}
	if v.inKernel && v.link.Missing != nil {
		v.checkWithoutDriver(ctx)
		return v.Checkup
	}
	for _, step := range []func(context.Context){
		v.checkModules, v.checkLink, v.checkSM, v.checkPKey, v.checkPath, v.checkMTU, v.checkDM, v.checkRules,
		v.checkVerbs, v.checkLogins, v.checkMultipath,
	} {
		if !v.allDrained() {
			v.walk(func() { step(ctx) })
		}
	}
	return v.Checkup
}

func (v *visit) onAdapter() bool { return v.inKernel || v.byVerbs }

// allDrained reports whether drains have left nothing of the plan, so that nothing more may be tried.
func (v *visit) allDrained() bool { return len(v.drained) > 0 && len(v.entries) == 0 && v.gap == nil }

// stated reports whether the TARGET needs no discovery.
func (v *visit) stated() bool {
	return v.target.Form == config.FormAddTarget || v.target.Form == config.FormRootPath
}

// statesGID reports whether the TARGET states its IDs, and a port on InfiniBand.
func (v *visit) statesGID() bool { return v.onAdapter() && v.target.Port == 0 && v.stated() }

func (v *visit) pkey() mad.PKey { return cmp.Or(v.Options.PKey, v.target.PKey) }

func (v *visit) checkModules(ctx context.Context) {
	const ublkControl = "sys/class/misc/ublk-control"
	if v.byVerbs {
		v.checkVerbsModules(ctx)
	}
	switch {
	case v.inKernel && v.link.Local.IsValid() && v.link.Adapter == nil && v.Ports.HasDriver(v.link.Local):
		v.fail(StepModules, v.Ports.NoAdapterError(v.link))
	case v.inKernel && len(v.Ports.Adapters()) == 0 && v.Ports.Via().Sim == 0:
		v.fail(StepModules, errcode.Wrap(errcode.NotFound, errors.New("the kernel has no RDMA adapter"),
			"Load the adapter's driver, such as mlx5_ib. On Ethernet, name the target as HOST:PORT and use --frontend nbd."))
	case v.inKernel:
		v.kernelModules(ctx, &v.Checkup)
	case v.Frontend == backend.Socket && v.byVerbs:
	case v.Frontend == backend.Socket:
		v.skip(StepModules, "srpinit's own sessions and sockets need none")
	case v.Frontend == backend.Ublk || v.Frontend != backend.NBD && sysfs.At(v.Driver.Root).Has(ublkControl):
		v.module(&v.Checkup, "ublk_drv", ublkControl, " Or use --frontend nbd.")
	default:
		v.module(&v.Checkup, "nbd", "sys/module/nbd", " --frontend socket needs none.")
	}
}

func (v *visit) checkLink(ctx context.Context) {
	if v.target.Form == config.FormIOCGUID || v.onAdapter() && v.target.Port == 0 {
		v.ports = v.Ports.Fabric(ctx)
		if len(v.ports) == 0 {
			v.fail(StepLink, v.Ports.NoFabricError())
			return
		}
		v.ports = v.cabled(v.ports)
		return
	}
	switch i, found := localport.InterfaceOf(v.link.Local); {
	case v.linkErr != nil && (v.link.Adapter == nil || !errors.Is(v.linkErr, umad.ErrNoSM)):
		v.fail(StepLink, v.linkErr)
	case v.link.Adapter != nil && (v.onAdapter() || !v.link.Adapter.RoCE):
		v.pass(StepLink, "%v is up, and has the address %v", v.link.Adapter, v.link.Local)
		if !v.link.Adapter.RoCE {
			v.ports = []ioc.Port{v.Ports.Open(ctx, v.link.Adapter)}
		}
	case !found:
		v.fail(StepLink, localport.NotOursError(v.link.Local))
	case !i.Up:
		v.fail(StepLink, errLinkDown(i))
	default:
		v.pass(StepLink, "%s is up, and has the address %v", i.Name, i.Addr)
		if !v.inKernel && !v.link.Peer.IsLoopback() {
			v.warn(StepLink, v.Ports.CheckOwnRoCE(v.link.Local))
		}
	}
}

// checkWithoutDriver does what it can while the adapter's driver is not loaded.
func (v *visit) checkWithoutDriver(ctx context.Context) {
	v.fail(StepModules, v.linkErr)
	if v.login {
		v.fail(StepModules, v.Ports.NoAdapterError(v.link))
	}
	v.skip(StepModules, "%v is not loaded; a login will load it, and use the kernel", v.link.Missing)
	v.walk(
		func() { v.kernelModules(ctx, &v.Checkup) },
		func() { v.checkLink(ctx) },
		func() {
			if !v.stated() && !v.link.Missing.IWARP { // until the driver is loaded, srpinit's own RoCE can ask
				v.fail(StepPath, v.Discover(ctx, []string{v.link.Peer.String()})[0].Err)
				v.pass(StepPath, "%v answers discovery", v.link.Peer)
			}
		})
	v.skip(StepLogin, "only --login loads the driver, and tries the adapter")
}

// transport names the protocol of a TARGET that is not on InfiniBand.
func (v *visit) transport() localport.Transport {
	if v.link.Adapter.IsIWARP() {
		return localport.IWARP
	}
	return localport.RoCE
}

func (v *visit) checkSM(ctx context.Context) {
	v.withoutSA = v.byVerbs && v.stated() && slices.ContainsFunc(v.ports, lacksUmad)
	switch {
	case v.ports == nil:
		v.skip(StepSM, "%s has no subnet manager", v.transport())
	case v.withoutSA:
		v.skip(StepSM, "only a user of umad can ask it, and the TARGET needs no discovery")
	default:
		v.ports = v.managed(ctx, &v.Checkup, v.ports, v.Options.RequireAll)
	}
}

func (v *visit) checkPKey(context.Context) {
	switch {
	case v.ports == nil:
		v.skip(StepPKey, "%s has no table of partitions", v.transport())
	case v.target.Port == 0 && v.stated():
		v.ports = v.members(v.ports, cmp.Or(v.pkey(), ib.DefaultPKey))
	default:
		v.ports = v.members(v.ports, v.pkey())
	}
}

// checkPath plans the login, because on RoCE only an answer to discovery shows that there is a path.
func (v *visit) checkPath(ctx context.Context) {
	byGID := v.statesGID()
	if byGID && !v.withoutSA {
		v.reachable(ctx, &v.Checkup, v.ports, mad.Addr{GID: v.target.DGID, PKey: cmp.Or(v.pkey(), ib.DefaultPKey)})
		if v.Err() != nil {
			return
		}
	}
	v.plan(ctx, v.Config.Rules)
	if len(v.denied) > 0 && v.Name == "" {
		v.plan(ctx, nil)
	}
	for _, err := range v.drained {
		v.skip(StepPath, "%v", err)
	}
	switch kind := errcode.Of(v.gap); {
	case v.allDrained():
	case errors.Is(v.gap, umad.ErrNoDevice):
		v.fail(StepModules, v.gap)
	case v.target.Form == config.FormIOCGUID:
		v.notePorts()
	case len(v.entries)+len(v.denied) == 0 &&
		(v.stated() || kind != errcode.NotFound || v.inKernel && v.link.Adapter == nil):
		v.fail(StepPath, v.gap)
	case byGID && v.withoutSA:
		v.skip(StepPath, "only the login shows it")
		v.keepReachable(ctx)
	case byGID:
	case v.stated():
		v.pass(StepPath, "%v has a route to %v", v.link.Local, v.link.Peer)
	default:
		v.pass(StepPath, "%v answers %v", v.link.Peer, v.link.Local)
	}
}

// notePorts notes the paths that a scan has found.
func (v *visit) notePorts() {
	if len(v.entries) == 0 {
		v.skip(StepPath, "no port of the controller is known and allowed")
	}
	for _, p := range v.requests {
		v.pass(StepPath, "%v reaches %v", p.Requests[0].Port, p.Requests[0].Target.Addr)
	}
	for _, p := range v.paths {
		v.pass(StepPath, "%s reaches %v", p.Adapter, p.Address)
	}
}

func (v *visit) plan(ctx context.Context, rules config.Rules) {
	var failures []error
	targets, o := []config.Target{v.target}, v.Options
	o.Rules, v.paths, v.entries = rules, nil, nil
	if v.inKernel {
		var rounds [][]*kernel.Path
		rounds, failures = v.Kernel.Predict(ctx, targets, o)
		v.requests = nil
		for n, paths := range rounds { // with stated IDs, the kernel takes the later ones for the first
			for _, p := range paths {
				if n == 0 || p.ChoosesExt {
					v.requests = append(v.requests, p)
				}
			}
		}
		for _, p := range v.requests {
			v.entries = append(v.entries, p.Requests[0].Target)
		}
	} else {
		var services []*backend.Nexus
		services, failures = v.PlanUser(ctx, targets, o)
		for _, s := range services {
			for _, p := range s.Paths {
				v.paths, v.entries = append(v.paths, p), append(v.entries, p.Entry())
			}
		}
	}
	v.drained = nil
	for _, err := range failures {
		switch errcode.SkipOf(err) {
		case errcode.Denied:
			v.denied = append(v.denied, err)
		case errcode.Drained:
			v.drained = append(v.drained, err)
		default:
			v.gap = cmp.Or(v.gap, err)
		}
	}
}

func (v *visit) checkDM(context.Context) {
	v.fail(StepDM, v.gap)
	if v.stated() {
		v.skip(StepDM, "the TARGET states its IDs")
		return
	}
	for _, e := range v.entries {
		v.pass(StepDM, "controller %v has id_ext %v", e.IOCGUID, e.IDExt)
	}
	if len(v.entries) == 0 {
		v.pass(StepDM, "the target lists the service")
	}
}

// checkRules reports what the rules deny of the plan that up would make.
// A TARGET from the command line goes on, as login ignores the rules.
func (v *visit) checkRules(context.Context) {
	if len(v.Config.Rules) == 0 {
		v.skip(StepRules, "there are none")
	} else if len(v.denied) == 0 {
		v.pass(StepRules, "none denies it")
	}
	for _, denial := range v.denied {
		v.skip(StepRules, "%v", denial)
		if len(v.entries) == 0 {
			v.fail(StepRules, errcode.Wrap(errcode.NotFound, denial,
				"Change that rule, or take the target out of the config file."))
		}
	}
	if len(v.denied) > 0 && v.Name == "" {
		v.skip(StepRules, "up and daemon obey the rules, but login does not")
	}
}

func (v *visit) checkLogins(ctx context.Context) {
	for _, p := range v.paths {
		v.walk(func() { v.checkOwnLogin(ctx, p) })
	}
	for _, p := range v.requests {
		v.walk(func() { v.checkKernelLogin(ctx, p) })
	}
	for _, a := range v.attached { // discovery does not find a path that is down
		if a.Frontend == backend.Kernel && a.State != backend.Running && v.LeadsTo(a, v.target, v.link.Peer) {
			v.inspect(a, nil)
		}
	}
}

// linkTo finds the way to a TARGET that has an IP address. It opens nothing.
func (d *doctor) linkTo(ctx context.Context, t config.Target) (localport.Link, error) {
	local, host := d.Ports.Ends(t)
	return d.Ports.Route(ctx, local, host)
}
