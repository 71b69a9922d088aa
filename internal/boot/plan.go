// Package boot takes a machine from an initramfs to a root on an SRP disk, or to a kernel on one.
package boot

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/kernelargs"
	"github.com/srpinit/srpinit/internal/volume"
)

// NewRoot is where the root is mounted.
const NewRoot = "/sysroot"

// Origin is where the boot's target comes from.
type Origin string

// The origins, of which the first that has a target counts.
const (
	FromCmdline Origin = "cmdline"
	FromSBFT    Origin = "sbft"
	FromFile    Origin = "config"
	FromDHCP    Origin = "dhcp"
	// FromNowhere is for a plan that only logs in, and has no target.
	FromNowhere Origin = "none"
)

// Plan is all that can be known of a boot beforehand.
type Plan struct {
	Cmdline
	// Config has the file, and the command line's tunables.
	Config config.Config
	Origin Origin
	// Switch says that the root is to become this process's.
	Switch   bool
	Warnings []string

	// static is the addresses that the command line has another program set.
	static []netip.Addr
}

// Tables returns the files of the firmware's sBFTs, on the machine at root.
func Tables(root string) (files []string) {
	dir := sysfs.At(root, "sys/firmware/acpi/tables")
	for _, name := range dir.List("", "sBFT*") {
		files = append(files, filepath.Join(dir.Path, name))
	}
	return files
}

func readTable(file string) (string, error) {
	const most = 64 << 10 // that its offsets can reach
	f, err := os.Open(file)
	if err != nil {
		return "", err
	}
	defer f.Close()
	b, err := io.ReadAll(io.LimitReader(f, most))
	if err != nil {
		return "", err
	}
	path, err := config.RootPathOfSBFT(b)
	if err != nil {
		return "", fmt.Errorf("%s: %w", file, err)
	}
	return path, nil
}

// NewPlan joins the sources. With mayDHCP, a network that is needed and not described comes from DHCP.
func NewPlan(line Cmdline, cfg config.Config, tables []string, switchRoot, mayDHCP bool) (*Plan, error) {
	p := &Plan{Cmdline: line, Config: cfg, Switch: switchRoot && line.mountsRoot(), Origin: FromCmdline}
	p.Warnings = slices.Clone(line.Ignored)
	if _, taken := cfg.Entry(config.BootName); taken && len(p.Target.Paths) > 0 {
		return nil, badInput(fmt.Errorf("the config file has a target named %s, which is also the name of srp.target",
			config.BootName), "Rename it.")
	}
	broken := p.addTables(tables)
	switch {
	case len(p.Target.Paths) > 0:
	case len(cfg.Targets)+len(cfg.Rules) > 0:
		p.Origin = FromFile
		if len(p.Target.LUNs) > 0 || p.Target.Frontend != "auto" && len(p.RXE) == 0 {
			p.Warnings = append(p.Warnings, "srp.lun and srp.frontend do not apply to the config file's targets")
		}
	default:
		p.Origin = FromDHCP
	}
	if p.LoginOnly {
		return p, p.planLogin(broken)
	}
	if err := p.planNetwork(mayDHCP); err != nil {
		return nil, err
	}
	leases := slices.ContainsFunc(p.Net.IPs, func(ip kernelargs.IP) bool { return ip.DHCP })
	if p.Origin == FromDHCP && (broken != nil || !leases) {
		if broken == nil {
			broken = errors.New("no boot target is configured")
		}
		return nil, badInput(broken, "Add srp.target=TARGET to the kernel command line, or ip=dhcp for a root path.")
	} else if broken != nil {
		p.Warnings = append(p.Warnings, "ignoring the firmware's sBFT: "+broken.Error())
	}
	if err := p.chooseRoot(); err != nil {
		return nil, err
	}
	return p, p.checkSources()
}

// planNetwork refuses a line only if the boot needs an address, and every word that would give one is ignored.
func (p *Plan) planNetwork(mayDHCP bool) error {
	n := &p.Net
	addressed := func() bool { return slices.ContainsFunc(n.IPs, kernelargs.IP.Addresses) }
	if mayDHCP && p.NeedsIP() && len(n.IPs) == 0 && !n.Off && !n.LostAddress {
		n.AddDHCP()
	}
	if mayDHCP && p.requiresIP() && n.LostAddress && !addressed() {
		return badInput(fmt.Errorf("the kernel command line: %w", errors.Join(n.Ignored...)), "")
	}
	for _, reason := range n.Ignored {
		p.Warnings = append(p.Warnings, "ignoring "+reason.Error())
	}
	if p.Switch && p.NeedsIP() && !addressed() {
		p.Warnings = append(p.Warnings, "no ip= gives an address, and a target needs IP")
	}
	if p.Switch {
		p.warnOfDevices()
	}
	return nil
}

// warnOfDevices names the interfaces that the boot will not find, or will not make.
func (p *Plan) warnOfDevices() {
	warn := func(format, name string) { p.Warnings = append(p.Warnings, fmt.Sprintf(format, name)) }
	devices := slices.Clone(p.RXE)
	for _, ip := range p.Net.IPs {
		devices = append(devices, ip.Device)
	}
	for _, l := range p.Net.Unused(devices) {
		warn("no ip= uses %s, so it is not made", l.Name)
	}
	for _, l := range p.Net.Links {
		devices = append(devices, l.Lower...)
	}
	slices.Sort(devices)
	for _, device := range slices.Compact(devices) {
		switch {
		case p.Net.NeedsUdev(device):
			warn("%s is a name that udev gives, and the image has no udev; add ifname=%[1]s:MAC", device)
		case p.Net.IsIPoIB(device) && strings.Contains(device, "."):
			warn("%s is a child interface of IPoIB, which srpinit does not make", device)
		case device != "" && !p.Net.IsKnown(device):
			warn("no bond=, bridge=, vlan= or ifname= defines %s, and the kernel seldom gives such a name", device)
		}
	}
}

// checkSources refuses a required mount that /init would wait for in vain.
// It only warns of a missing program, as the image may have been given that.
func (p *Plan) checkSources() error {
	for _, m := range p.Mounts() {
		if p.Switch && (m.LUKS != nil || m.Fsck) {
			p.Warnings = append(p.Warnings,
				fmt.Sprintf("%v needs cryptsetup or fsck, and srpinit's own image has neither", m.Source))
		}
		if p.Switch && !m.Optional && m.Source.Kind == "DEVICE" && filepath.Dir(m.Source.Value) != "/dev" {
			return badInput(fmt.Errorf("%v is a name that udev, multipathd, lvm or cryptsetup gives, and the image has none",
				m.Source), "Name it by its WWID, UUID or label. For LVM, LUKS or multipath, use dracut or initramfs-tools.")
		}
	}
	return nil
}

func badInput(err error, next string) error { return errcode.Wrap(errcode.BadInput, err, next) }

// addTables takes the firmware's targets. Where the command line or the file has a target called boot, they only
// lend their initiator IDs.
func (p *Plan) addTables(files []string) (broken error) {
	named := len(p.Target.Paths) > 0
	for _, file := range files {
		path, err := readTable(file)
		if err != nil {
			broken = errors.Join(broken, err)
			continue
		}
		if _, taken := p.Config.Entry(config.BootName); !named && !taken {
			p.Origin = FromSBFT
			broken = errors.Join(broken, p.addRootPath(path))
		} else if used, err := config.ParseTarget(path); err == nil {
			p.keepIdentity(used)
		}
	}
	return broken
}

func (p *Plan) keepIdentity(used config.Target) {
	if slices.ContainsFunc(p.Config.Settings, func(s string) bool { return strings.HasPrefix(s, "initiator_") }) {
		return
	}
	for _, e := range p.Entries() {
		for i, t := range e.Paths {
			if t.IOCGUID == used.IOCGUID && t.InitiatorExt == nil && t.InitiatorGUID == 0 {
				e.Paths[i].InitiatorExt, e.Paths[i].InitiatorGUID = used.InitiatorExt, used.InitiatorGUID
			}
		}
	}
}

func (p *Plan) addRootPath(path string) error {
	t, err := config.ParseTarget(path)
	if err == nil && t.Form != config.FormRootPath {
		err = fmt.Errorf("%.200q is not an ib_srp: root path", path)
	} else if err == nil {
		p.Target.Addresses, p.Target.Paths = append(p.Target.Addresses, path), append(p.Target.Paths, t)
	}
	return err
}

func (p *Plan) awaitsRootPath() bool { return p.Origin == FromDHCP && len(p.Target.Paths) == 0 }

// NeedsIP reports whether a path of a target, or the name of the target itself, comes over IP.
func (p *Plan) NeedsIP() bool {
	return p.Origin == FromDHCP ||
		slices.ContainsFunc(p.Entries(), func(e config.Entry) bool { return slices.ContainsFunc(e.Paths, overIP) })
}

// requiresIP reports whether the boot cannot succeed without an address.
func (p *Plan) requiresIP() bool {
	return p.awaitsRootPath() || slices.ContainsFunc(p.Entries(), func(e config.Entry) bool {
		return !e.Optional && !slices.ContainsFunc(e.Paths, func(t config.Target) bool { return !overIP(t) })
	})
}

// overIP reports whether t is surely behind an IP address. Any other GID may be InfiniBand's.
func overIP(t config.Target) bool { return t.Port != 0 || netip.AddrFrom16(t.DGID).Is4In6() }

// Entries returns the boot's target, if it has one, and then the file's.
func (p *Plan) Entries() []config.Entry {
	if len(p.Target.Paths) == 0 {
		return p.Config.Targets
	}
	return append([]config.Entry{p.Target}, p.Config.Targets...)
}

// chooseRoot takes root=, or else the file's mount on /, or else the one file system on the boot's LUN.
func (p *Plan) chooseRoot() error {
	i := slices.IndexFunc(p.Config.Mounts, func(m config.Mount) bool { return m.Path == "/" })
	switch source := &p.Root.Source; {
	case p.Kexec:
		p.Root = config.Mount{}
	case source.Kind == "" && source.Value != "":
		e, found := p.Config.Entry(source.Value)
		source.Value = cmp.Or(e.Name, strings.ToLower(source.Value))
		if !found && (source.Value != config.BootName || p.Origin == FromFile) {
			return badInput(fmt.Errorf("root=%v names no target", source),
				"The target from srp.target, an sBFT or DHCP has the name boot.")
		}
	case source.Kind == "DEVICE" && (source.Value == "/dev/nfs" || source.Value == "/dev/cifs"):
		return badInput(fmt.Errorf("root=%s asks for a network file system, and srpinit mounts only disks", source.Value),
			"Name the root by its WWID, UUID or label. If another initramfs mounts it, use --login-only.")
	case source.Kind != "":
	case i >= 0:
		m := p.Config.Mounts[i]
		p.Root = config.Mount{
			Source: m.Source, Type: cmp.Or(p.Root.Type, m.Type),
			Options: strings.TrimSuffix(p.Root.Options+","+m.Options, ","), LUKS: m.LUKS, Fsck: m.Fsck,
		}
	case p.Origin != FromFile:
		*source = p.soleSource()
	case p.Switch:
		return badInput(errors.New("no root file system is configured"),
			"Add root= to the kernel command line, or a mount with the path / to the config file.")
	}
	return nil
}

// soleSource names the one file system on the boot's LUN. DHCP may be yet to say which LUN that is.
func (p *Plan) soleSource() config.Source {
	source := config.Source{Kind: volume.Sole, Value: config.BootName}
	if len(p.Target.Paths) == 0 {
		return source
	}
	if luns := slices.Concat(p.Target.LUNs, p.Target.Paths[0].LUNs); len(luns) > 0 {
		source.LUN = luns[0]
	}
	return source
}

// Mounts returns the root, if there is one, and then the file's mounts, which lie in it if it is switched to.
func (p *Plan) Mounts() (mounts []config.Mount) {
	if !p.mountsRoot() {
		return nil
	}
	if root := p.Root; root.Source != (config.Source{}) {
		root.Path = NewRoot
		if root.Source.Kind == volume.Sole {
			root.Source = p.soleSource()
		}
		mounts = append(mounts, root)
	}
	for _, m := range p.Config.Mounts {
		if m.Path == "/" {
			continue
		} else if p.Switch {
			m.Path = NewRoot + m.Path
		}
		mounts = append(mounts, m)
	}
	return mounts
}
