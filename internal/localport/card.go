package localport

import (
	"net/netip"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/linux/kmod"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// Driver is the RDMA driver of a network card. It is a module beside the card's Ethernet driver.
type Driver struct {
	Module string
	// Interface is the card's own, which may lie under a VLAN, a bond or a bridge.
	Interface string
	// IWARP says that it is known to provide iWARP, not RoCE.
	IWARP bool

	// function is the auxiliary device that it drives, if there is one.
	function string
}

// companions has the RDMA modules that may find their cards without an auxiliary device, by Ethernet driver.
var companions = map[string]Driver{
	"be2net":    {Module: "ocrdma"},
	"bnxt_en":   {Module: "bnxt_re"},
	"cxgb4":     {Module: "iw_cxgb4", IWARP: true},
	"hns3":      {Module: "hns_roce_hw_v2"},
	"i40e":      {Module: "i40iw", IWARP: true},
	"mlx4_core": {Module: "mlx4_ib"},
	"mlx5_core": {Module: "mlx5_ib"},
	"qede":      {Module: "qedr"},
}

func netDir(root, name string) *sysfs.Dir { return sysfs.At(root, "sys/class/net", name) }

// lowerInterfaces returns those that an interface lies on directly.
func lowerInterfaces(dir *sysfs.Dir) (names []string) {
	for _, link := range dir.List("", "lower_*") {
		names = append(names, strings.TrimPrefix(link, "lower_"))
	}
	return names
}

// cardsAt returns the interfaces of the hardware that carries a local address.
func (p *Ports) cardsAt(local netip.Addr) (cards []string) {
	i, found := InterfaceOf(local)
	if !found {
		return nil
	}
	stack := []string{i.Name}
	for n := 0; n < len(stack); n++ {
		dir := netDir(p.env.Root, stack[n])
		if dir.Has("device") {
			cards = append(cards, stack[n])
		}
		for _, lower := range lowerInterfaces(dir) {
			if !slices.Contains(stack, lower) {
				stack = append(stack, lower)
			}
		}
	}
	return cards
}

// driversAt returns the installed RDMA drivers of the cards that carry a local address, loaded or not.
func (p *Ports) driversAt(local netip.Addr) (drivers []Driver) {
	for _, card := range p.cardsAt(local) {
		drivers = append(drivers, p.driversOf(card)...)
	}
	return drivers
}

// HasDriver reports whether an RDMA driver is installed for a card that carries a local address.
func (p *Ports) HasDriver(local netip.Addr) bool { return len(p.driversAt(local)) > 0 }

func (p *Ports) driversOf(card string) (drivers []Driver) {
	device := sysfs.At(netDir(p.env.Root, card).Path, "device")
	for _, name := range device.List("", "*.*.*") { // as in mlx5_core.rdma.0
		function := sysfs.At(device.Path, name)
		alias := kmod.Alias(function)
		if !strings.HasPrefix(alias, "auxiliary:") {
			continue
		}
		for _, module := range p.modules.Resolve(alias) {
			if p.isRDMAModule(module) {
				drivers = append(drivers, Driver{module, card, strings.HasSuffix(alias, ".iwarp"), function.Path})
			}
		}
	}
	ethernet, _ := os.Readlink(filepath.Join(device.Path, "driver"))
	d, known := companions[path.Base(ethernet)]
	// If the module goes by auxiliary devices, a card without one has no RDMA, or has it switched off.
	if known && p.isRDMAModule(d.Module) && !p.modules.Serves(d.Module, "auxiliary") {
		d.Interface = card
		drivers = append(drivers, d)
	}
	return drivers
}

func (p *Ports) isRDMAModule(module string) bool {
	return slices.ContainsFunc(p.modules.Files(module), func(file string) bool {
		return kmod.Name(file) == "ib_core" || strings.Contains(file, "/infiniband/")
	})
}
