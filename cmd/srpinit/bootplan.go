package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/boot"
	"github.com/srpinit/srpinit/internal/support/kernelargs"
	"github.com/srpinit/srpinit/internal/wire"
)

const noBootTarget = "No SRP target is configured for the boot, so there is nothing to attach."

// bootPlan is the result of boot --dry-run.
type bootPlan struct {
	Timeout float64           `json:"timeout_seconds"`
	Network []interfaceJSON   `json:"network"`
	Names   map[string]string `json:"interface_names,omitempty"`
	Links   []linkJSON        `json:"links,omitempty"`
	Routes  []routeJSON       `json:"routes,omitempty"`
	RXE     []string          `json:"rxe"`
	Origin  boot.Origin       `json:"origin"`
	Targets []bootTargetJSON  `json:"targets"`
	Mounts  []bootMountJSON   `json:"mounts"`
	Kexec   bool              `json:"kexec"`
	Init    []string          `json:"init"`
	// LoginOnly leaves the network to the initramfs. NeedsIP says whether a target needs one.
	LoginOnly bool `json:"login_only,omitempty"`
	NeedsIP   bool `json:"needs_ip,omitempty"`
}

type interfaceJSON struct {
	Device  string `json:"device"`
	DHCP    bool   `json:"dhcp"`
	Address string `json:"address,omitempty"`
	Gateway string `json:"gateway,omitempty"`
	MTU     int    `json:"mtu,omitempty"`
}

// linkJSON is a bond, a bridge or a VLAN.
type linkJSON struct {
	Name    string              `json:"name"`
	Kind    kernelargs.LinkKind `json:"kind"`
	Lower   []string            `json:"lower"`
	Tag     int                 `json:"vlan_id,omitempty"`
	Options []string            `json:"options,omitempty"`
	MTU     int                 `json:"mtu,omitempty"`
}

type routeJSON struct {
	To      netip.Prefix `json:"to"`
	Gateway netip.Addr   `json:"gateway,omitzero"`
	Device  string       `json:"device,omitempty"`
}

type bootTargetJSON struct {
	Name      string   `json:"name"`
	Addresses []string `json:"addresses"`
	Frontend  string   `json:"frontend"`
}

type bootMountJSON struct {
	Source  string `json:"source"`
	Path    string `json:"path"`
	Type    string `json:"type"`
	Options string `json:"options"`
}

func describeBoot(p *boot.Plan) bootPlan {
	r := bootPlan{
		Timeout: p.Config.Timeout.Seconds(), Origin: p.Origin, Kexec: p.Kexec, RXE: append([]string{}, p.RXE...),
		Network: []interfaceJSON{}, Targets: []bootTargetJSON{}, Mounts: []bootMountJSON{}, Init: []string{},
	}
	r.LoginOnly, r.NeedsIP = p.LoginOnly, p.NeedsIP()
	describeNetwork(&r, &p.Net)
	for _, e := range p.Entries() {
		r.Targets = append(r.Targets, bootTargetJSON{e.Name, e.Addresses, e.Frontend})
	}
	for _, m := range p.Mounts() {
		r.Mounts = append(r.Mounts, bootMountJSON{m.Source.String(), m.Path, cmp.Or(m.Type, "auto"), m.Options})
	}
	if p.Switch {
		r.Init = p.Inits()
	}
	return r
}

func describeNetwork(r *bootPlan, n *kernelargs.Network) {
	r.Names = make(map[string]string)
	for name, addr := range n.Names {
		r.Names[name] = addr.String()
	}
	for _, l := range n.Links {
		link := linkJSON{Name: l.Name, Kind: l.Kind, Lower: l.Lower, Tag: l.Tag, MTU: l.MTU}
		for _, o := range l.Options {
			link.Options = append(link.Options, o.Key+"="+o.Value)
		}
		r.Links = append(r.Links, link)
	}
	for _, ip := range n.IPs {
		i := interfaceJSON{Device: ip.Device, DHCP: ip.DHCP, MTU: ip.MTU}
		if i.Device == "" || i.Device == kernelargs.BootIf {
			i.Device = n.BootAddr.String()
		}
		if ip.Address.IsValid() {
			i.Address = ip.Address.String()
		}
		if ip.Gateway.IsValid() {
			i.Gateway = ip.Gateway.String()
		}
		if ip.Addresses() {
			r.Network = append(r.Network, i)
		}
	}
	for _, route := range n.Routes {
		r.Routes = append(r.Routes, routeJSON(route))
	}
}

// networkSteps returns one line for each.
func (r bootPlan) networkSteps() (steps []string) {
	for _, name := range slices.Sorted(maps.Keys(r.Names)) {
		steps = append(steps, name+" is the interface with the address "+r.Names[name])
	}
	for _, l := range r.Links {
		text := fmt.Sprintf("%s is a %s of %s", l.Name, l.Kind, strings.Join(l.Lower, " and "))
		if l.Kind == kernelargs.VLAN {
			text = fmt.Sprintf("%s is VLAN %d on %s", l.Name, l.Tag, l.Lower[0])
		}
		steps = append(steps, strings.Join(append([]string{text}, l.Options...), ", ")+mtuClause(l.MTU))
	}
	unnamed := "the first interface"
	if len(r.Links) > 0 {
		unnamed += ", or the bond, bridge or VLAN on it"
	}
	for _, i := range r.Network {
		text := cmp.Or(i.Address, "DHCP") + " on " + cmp.Or(i.Device, unnamed)
		if i.Gateway != "" {
			text += ", gateway " + i.Gateway
		}
		steps = append(steps, text+mtuClause(i.MTU))
	}
	for _, route := range r.Routes {
		text := fmt.Sprint("a route to ", route.To)
		if route.Gateway.IsValid() {
			text += fmt.Sprint(" through ", route.Gateway)
		}
		if route.Device != "" {
			text += " on " + route.Device
		}
		steps = append(steps, text)
	}
	for _, name := range r.RXE {
		steps = append(steps, "soft RoCE on "+name)
	}
	return steps
}

func mtuClause(mtu int) string {
	if mtu == 0 {
		return ""
	}
	return fmt.Sprint(", MTU ", mtu)
}

func (r bootPlan) writeText(w io.Writer) {
	line := func(step, format string, args ...any) {
		fmt.Fprintf(w, "%s\t%s\n", step, wire.Printable(fmt.Sprintf(format, args...)))
	}
	switch {
	case r.Origin == boot.FromNowhere:
		fmt.Fprintln(w, noBootTarget)
		return
	case r.LoginOnly:
		line("wait", "%g s for all of this", r.Timeout)
	default:
		line("wait", "%g s for all of this, and then try again", r.Timeout)
	}
	if r.LoginOnly && r.NeedsIP {
		line("network", "an IP address, which the initramfs must set")
	}
	for _, step := range r.networkSteps() {
		line("network", "%s", step)
	}
	if r.Origin == boot.FromDHCP {
		line("log in", "boot: the DHCP root path")
	}
	for i, t := range r.Targets {
		origin := boot.FromFile
		if i == 0 {
			origin = r.Origin
		}
		line("log in", "%s: %s (from %s, frontend %s)", t.Name, strings.Join(t.Addresses, " or "), origin, t.Frontend)
	}
	for _, m := range r.Mounts {
		line("mount", "%s on %s, type %s, options %s", m.Source, m.Path, m.Type, cmp.Or(m.Options, "defaults"))
	}
	if r.Kexec {
		line("kexec", "the first kernel that the disks' boot configuration names, after logging out")
	} else if !r.LoginOnly {
		line("switch root", "to %s, and run %s", boot.NewRoot, strings.Join(r.Init, " or "))
	}
}
