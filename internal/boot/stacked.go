package boot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/kmod"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/kernelargs"
)

var linkModules = map[kernelargs.LinkKind]string{
	kernelargs.Bond: "bonding", kernelargs.Bridge: "bridge", kernelargs.VLAN: "8021q",
}

// build makes a bond, a bridge or a VLAN, as far as it is not there yet. One member is enough.
func (b *Boot) build(ctx context.Context, l kernelargs.Link) (link netlink.Link, err error) {
	var lower []netlink.Link
	for _, device := range l.Lower {
		found, failure := b.find(ctx, device)
		if failure == nil {
			lower = append(lower, found)
		}
		err = cmp.Or(err, failure)
	}
	if len(lower) == 0 {
		return nil, err
	}
	if !slices.Contains(b.built, l.Name) {
		if err != nil {
			b.warnOnce(fmt.Sprintf("%s lacks a member: %v", l.Name, err))
		}
		if err := b.create(ctx, l, lower[0]); err != nil {
			return nil, errcode.Wrap(errcode.Failed, fmt.Errorf("make the %s %s: %w", l.Kind, l.Name, err),
				fmt.Sprintf("Check %s=, and that the image has the module %s.", l.Kind, linkModules[l.Kind]))
		}
		b.built = append(b.built, l.Name)
	}
	link, err = netlink.LinkByName(l.Name)
	if err != nil {
		return nil, err
	}
	var failures []error
	for _, member := range lower {
		if err := join(member, link); err != nil {
			failures = append(failures, fmt.Errorf("put %s under %s: %w", member.Attrs().Name, l.Name, err))
		}
	}
	if len(failures) == len(lower) {
		return nil, errors.Join(failures...)
	}
	for _, err := range failures {
		b.warnOnce(err.Error())
	}
	return netlink.LinkByName(l.Name) // it has taken a member's address
}

func (b *Boot) create(ctx context.Context, l kernelargs.Link, parent netlink.Link) error {
	loadErr := kmod.Load(ctx, linkModules[l.Kind]) // it may be built in
	attrs := netlink.NewLinkAttrs()
	attrs.Name = l.Name
	var link netlink.Link = &netlink.GenericLink{LinkAttrs: attrs, LinkType: string(l.Kind)}
	if l.Kind == kernelargs.VLAN {
		attrs.ParentIndex = parent.Attrs().Index
		link = &netlink.Vlan{LinkAttrs: attrs, VlanId: l.Tag}
	}
	// The bonding module makes bond0 as it loads, and another init may have made any of them.
	if present, err := netlink.LinkByName(l.Name); err == nil && present.Type() == string(l.Kind) {
		link = present
	} else if err := netlink.LinkAdd(link); err != nil {
		return cmp.Or(loadErr, err)
	}
	b.setOptions(l)
	b.tryMTU(link, l.MTU)
	return nil
}

// setOptions sets a bond's mode first, as the other options depend on it.
func (b *Boot) setOptions(l kernelargs.Link) {
	dir := sysfs.At(netClass, l.Name, "bonding")
	for _, isMode := range []bool{true, false} {
		for _, o := range l.Options {
			if (o.Key == "mode") != isMode {
				continue
			}
			for value := range strings.SplitSeq(o.Value, ";") {
				if o.Key == "arp_ip_target" { // a list
					value = "+" + value
				}
				if err := dir.Write(o.Key, value); err != nil {
					b.warnOnce(fmt.Sprintf("ignoring %s=%s of %s: %v", o.Key, o.Value, l.Name, err))
				}
			}
		}
	}
}

// join makes lower a member of upper, unless that is its VLAN, and switches it on.
func join(lower, upper netlink.Link) error {
	if upper.Type() != string(kernelargs.VLAN) && lower.Attrs().MasterIndex != upper.Attrs().Index {
		if err := netlink.LinkSetDown(lower); err != nil { // a bond takes no other
			return err
		}
		if err := netlink.LinkSetMaster(lower, upper); err != nil {
			return err
		}
	}
	return netlink.LinkSetUp(lower)
}
