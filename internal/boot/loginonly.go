package boot

import (
	"context"
	"os"
	"path/filepath"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/kmod"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/support/kernelargs"
	"github.com/srpinit/srpinit/internal/up"
	"github.com/srpinit/srpinit/internal/volume"
)

// planLogin ends the plan of a [LogIn]. broken is what is wrong with the firmware's tables.
func (p *Plan) planLogin(broken error) error {
	for _, ip := range p.Net.IPs {
		p.static = append(p.static, ip.Address.Addr())
	}
	p.Net = kernelargs.Network{BootAddr: p.Net.BootAddr} // srp.rxe may name that interface
	switch {
	case p.Origin == FromDHCP && broken != nil:
		return badInput(broken, "Add srp.target=TARGET to the kernel command line.")
	case p.Origin == FromDHCP:
		p.Origin = FromNowhere
	case broken != nil:
		p.Warnings = append(p.Warnings, "ignoring the firmware's sBFT: "+broken.Error())
	}
	return nil
}

// InAnyInitramfs also recognises one whose root is not in memory, such as an overlay on a compressed image.
func InAnyInitramfs() bool { return InInitramfs() || sysfs.At("/etc").Has("initrd-release") }

// loadRDMADrivers loads those that udev may not, as older kernels give them no alias.
// A login on an IP address chooses its driver itself.
func (p *Plan) loadRDMADrivers(ctx context.Context) {
	mayBeInfiniBand := func(e config.Entry) bool {
		return slices.ContainsFunc(e.Paths, func(t config.Target) bool { return !overIP(t) })
	}
	if len(p.Config.Rules) == 0 && !slices.ContainsFunc(p.Entries(), mayBeInfiniBand) {
		return
	}
	for _, module := range localport.MissingModules("/") {
		_ = kmod.Load(ctx, module) // a login that needs it says that there is no adapter
	}
}

// NameRoot waits for the one file system on the boot's LUN, and leaves its UUID in a file for the initramfs.
// A device's name would not do, as the paths may be yet to get a multipath map.
func (b *Boot) NameRoot(ctx context.Context, steps []up.Step) error {
	var disks []volume.Disk
	for _, s := range steps {
		for _, d := range backend.Volumes(b.Reconciler.Root, s.Sessions...) {
			d.Targets = []string{s.Name}
			disks = append(disks, d)
		}
	}
	return b.await(ctx, func() error {
		v, err := volume.Find(b.soleSource(), disks)
		if err != nil {
			return errcode.Wrap(errcode.NotFound, err,
				"Name the root itself, as in root=UUID=, and give a root path as netroot=. LVM and LUKS need that.")
		}
		uuid, err := v.UUID()
		if err != nil {
			return err
		}
		path := filepath.Join(b.Reconciler.RunDir, "boot-root.uuid")
		return os.WriteFile(path, []byte(uuid+"\n"), 0o600)
	})
}
