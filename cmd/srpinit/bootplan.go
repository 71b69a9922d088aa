package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/srpinit/srpinit/internal/boot"
	"github.com/srpinit/srpinit/internal/wire"
)

// bootPlan is the result of boot --dry-run.
type bootPlan struct {
	Timeout float64          `json:"timeout_seconds"`
	Network []interfaceJSON  `json:"network"`
	RXE     []string         `json:"rxe"`
	Origin  boot.Origin      `json:"origin"`
	Targets []bootTargetJSON `json:"targets"`
	Mounts  []bootMountJSON  `json:"mounts"`
	Kexec   bool             `json:"kexec"`
	Init    []string         `json:"init"`
}

type interfaceJSON struct {
	Device  string `json:"device"`
	DHCP    bool   `json:"dhcp"`
	Address string `json:"address,omitempty"`
	Gateway string `json:"gateway,omitempty"`
	MTU     int    `json:"mtu,omitempty"`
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
	for _, ip := range p.IPs {
		i := interfaceJSON{Device: cmp.Or(ip.Device, p.BootMAC), DHCP: ip.DHCP, MTU: ip.MTU}
		if ip.Address.IsValid() {
			i.Address = ip.Address.String()
		}
		if ip.Gateway.IsValid() {
			i.Gateway = ip.Gateway.String()
		}
		if i.DHCP || i.Address != "" {
			r.Network = append(r.Network, i)
		}
	}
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

func (r bootPlan) writeText(w io.Writer) {
	line := func(step, format string, args ...any) {
		fmt.Fprintf(w, "%s\t%s\n", step, wire.Printable(fmt.Sprintf(format, args...)))
	}
	line("wait", "%g s for all of this, and then try again", r.Timeout)
	for _, i := range r.Network {
		text := cmp.Or(i.Address, "DHCP") + " on " + cmp.Or(i.Device, "the first interface")
		if i.Gateway != "" {
			text += ", gateway " + i.Gateway
		}
		if i.MTU != 0 {
			text += fmt.Sprint(", MTU ", i.MTU)
		}
		line("network", "%s", text)
	}
	for _, name := range r.RXE {
		line("network", "soft RoCE on %s", name)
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
	} else {
		line("switch root", "to %s, and run %s", boot.NewRoot, strings.Join(r.Init, " or "))
	}
}
