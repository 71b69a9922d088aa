package localport

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/verbs"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// Dialer opens connections on an adapter's port, as a [verbs.Dialer] does.
type Dialer interface {
	connection.Dialer
	Windows() bool
}

// CheckBuild returns why this process cannot use the adapters from userspace, with the next step, or nil.
func (p *Ports) CheckBuild() error {
	if p.env.NoVerbs == nil && p.env.NewDialer == nil {
		return verbs.ErrNotBuilt
	}
	return p.env.NoVerbs
}

// CheckVerbs is [Ports.CheckBuild] for new paths, which the tunables may also keep off the adapters.
func (p *Ports) CheckVerbs() error {
	if err := p.CheckBuild(); err != nil || !p.cfg.Verbs.Disabled {
		return err
	}
	return errcode.Wrap(errcode.BadInput, errors.New("verbs.enable is false"),
		"For a userspace session on an RDMA adapter, set verbs.enable to true. A boot never uses verbs.")
}

// AdviseVerbs adds to the hint of err how to use the adapters, if userspace sessions cannot.
func (p *Ports) AdviseVerbs(err error) error {
	if reason := p.CheckVerbs(); reason != nil {
		return errcode.AddHint(err, errcode.Hint(reason))
	}
	return err
}

// CheckMemlock returns a [*verbs.MemlockError] unless the process may pin that many more bytes.
func (p *Ports) CheckMemlock(need int64) error { return p.env.CheckMemlock(need) }

// HasVerbsDevices reports whether the kernel offers its adapters to userspace.
func (p *Ports) HasVerbsDevices() bool { return sysfs.At(p.env.Root).Has(VerbsClass) }

// VerbsModule gives userspace the adapters, and brings ib_uverbs with it. VerbsClass is what it adds to sysfs.
const (
	VerbsModule = "rdma_ucm"
	VerbsClass  = "sys/class/misc/rdma_cm"
)

// VerbsDevices returns the files that a session on an adapter opens. It fails unless this user may open them.
func (p *Ports) VerbsDevices(a *Adapter) ([]string, error) {
	class := sysfs.At(p.env.Root, "sys/class/infiniband_verbs")
	names := class.List("", "uverbs*")
	i := slices.IndexFunc(names, func(name string) bool { return class.Text(name+"/ibdev") == a.Device })
	if i < 0 {
		return nil, fmt.Errorf("%w: %s has no uverbs device", verbs.ErrNoDevice, a.Device)
	}
	files := []string{"/dev/infiniband/rdma_cm", "/dev/infiniband/" + names[i]}
	for _, file := range files {
		if err := unix.Access(filepath.Join(p.env.Root, file), unix.R_OK|unix.W_OK); err != nil {
			return nil, fmt.Errorf("%w: %s: %w", verbs.ErrNoDevice, file, err)
		}
	}
	return files, nil
}

// LoadVerbs loads the modules that verbs need, if it may. A dial reports what is still missing.
func (p *Ports) LoadVerbs(ctx context.Context) {
	if p.env.LoadModule == nil || p.HasVerbsDevices() {
		return
	}
	for _, module := range []string{"ib_uverbs", VerbsModule} {
		if err := p.env.LoadModule(ctx, module); err != nil {
			p.env.Log.Debug().Err(err).Str("module", module).Msg("cannot load a module")
		}
	}
}

// NewDialer returns a dialer on the adapter's port that has an IP address or an InfiniBand GID.
// It may be called after p has been closed.
func (p *Ports) NewDialer(local netip.Addr, cfg verbs.Config) (Dialer, error) {
	if err := p.CheckBuild(); err != nil {
		return nil, err
	}
	return p.env.NewDialer(local, cfg), nil
}

func newVerbsDialer(local netip.Addr, cfg verbs.Config) Dialer { return verbs.NewDialer(local, cfg) }

// ActiveInfiniBand names the InfiniBand ports that are active now. It reads one attribute of each port.
func (p *Ports) ActiveInfiniBand() (names []string) {
	const active = 4
	class := sysfs.At(p.env.Root, "sys/class/infiniband")
	for _, device := range class.List("", "*") {
		for _, number := range class.List(device+"/ports", "[0-9]*") {
			port := sysfs.At(class.Path, device, "ports", number)
			if port.Number("state") >= active && port.Text("link_layer") != "Ethernet" {
				names = append(names, device+":"+number)
			}
		}
	}
	return names
}
