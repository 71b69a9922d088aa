package kernelargs

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

// LinkKind is the key of a [Link]'s word, and the kernel's name for that kind of interface.
type LinkKind string

// The kinds of [Link].
const (
	Bond   LinkKind = "bond"
	Bridge LinkKind = "bridge"
	VLAN   LinkKind = "vlan"
)

// Link is an interface to make on top of others.
type Link struct {
	Kind LinkKind
	Name string
	// Lower is the members of a bond or a bridge, or the one parent of a VLAN.
	Lower []string
	// Tag is a VLAN's ID.
	Tag int
	// Options and MTU are a bond's.
	Options []Option
	MTU     int
}

// Option is one of the bonding module's.
type Option struct{ Key, Value string }

// parseLink reads NAME:LOWER,LOWER. A bond may go on with :KEY=VALUE,KEY=VALUE:MTU. The defaults are dracut's.
func parseLink(kind LinkKind, value string) (l Link, err error) {
	fields := append(strings.SplitN(value, ":", 3), "", "")
	defaults := map[LinkKind][2]string{Bond: {"bond0", "eth0,eth1"}, Bridge: {"br0", "eth0"}}[kind]
	l = Link{Kind: kind, Name: cmp.Or(fields[0], defaults[0]), Lower: strings.Split(cmp.Or(fields[1], defaults[1]), ",")}
	if err := checkInterface(l.Name); err != nil {
		return l, err
	}
	switch {
	case kind == Bond:
		err = l.setBondOptions(fields[2])
	case fields[2] != "":
		err = errors.New("it has too many fields")
	case kind == VLAN:
		err = l.setTag()
	}
	for _, device := range l.Lower {
		err = cmp.Or(err, CheckDevice(device))
	}
	return l, err
}

// vlanName is the four styles: vlan0005, vlan5, eth0.0005 and eth0.5.
var vlanName = lazyregexp.New(`^(?:vlan|.+\.)(\d{1,4})$`)

func (l *Link) setTag() error {
	const highest = 4094
	if m := vlanName.FindStringSubmatch(l.Name); m != nil {
		l.Tag, _ = strconv.Atoi(m[1]) // four digits
	}
	if l.Tag == 0 || l.Tag > highest || len(l.Lower) != 1 || l.Lower[0] == "" {
		return fmt.Errorf("write IFACE.ID:IFACE or vlanID:IFACE, with an ID from 1 to %d", highest)
	}
	return nil
}

var (
	trailingMTU = lazyregexp.New(`^(.*):(\d*)$`)
	trailingMAC = lazyregexp.New(`=[[:xdigit:]]{2}(?::[[:xdigit:]]{2}){5}$`)
	bondOption  = lazyregexp.New(`^([a-z0-9_]{1,32})=([\w.:;+-]{1,256})$`)
)

func (l *Link) setBondOptions(text string) (err error) {
	if m := trailingMTU.FindStringSubmatch(text); m != nil && !trailingMAC.MatchString(text) {
		text = m[1]
		if m[2] != "" {
			l.MTU, err = parseMTU(m[2])
		}
	}
	for option := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || r == ' ' }) {
		m := bondOption.FindStringSubmatch(option)
		if m == nil {
			return fmt.Errorf("the option %.64q is not KEY=VALUE", option)
		}
		l.Options = append(l.Options, Option{m[1], m[2]})
	}
	return err
}

// Tops returns the interfaces that an ip= without a device means in place of one adapter.
// is reports whether a device of the command line is that adapter.
//
// A member of a bond or a bridge is never meant. A VLAN takes the place of its parent, unless another ip= has the VLAN.
func (n *Network) Tops(adapter string, is func(device string) bool) (tops []string) {
	var stack []Link // all that lies on the adapter
	for _, l := range n.Links {
		if slices.ContainsFunc(l.Lower, is) || slices.ContainsFunc(stack, l.liesOn) {
			stack = append(stack, l)
		}
	}
	var covers []Link // those of the stack that take the place of what they lie on
	for _, l := range slices.Backward(stack) {
		covered := slices.ContainsFunc(covers, func(upper Link) bool { return upper.liesOn(l) })
		free := !n.hasAddress(l.Name)
		if free && !covered {
			tops = slices.Insert(tops, 0, l.Name)
		}
		if free || covered || l.Kind != VLAN {
			covers = append(covers, l)
		}
	}
	if !slices.ContainsFunc(covers, func(l Link) bool { return slices.ContainsFunc(l.Lower, is) }) {
		tops = append(tops, adapter)
	}
	return tops
}

// Unused returns the links that lie under none of the devices. An empty device may mean any link.
func (n *Network) Unused(devices []string) (unused []Link) {
	if slices.Contains(devices, "") {
		return nil
	}
	for _, l := range slices.Backward(n.Links) {
		if slices.Contains(devices, l.Name) {
			devices = slices.Concat(devices, l.Lower)
		} else {
			unused = append(unused, l)
		}
	}
	return unused
}

func (l Link) liesOn(lower Link) bool { return slices.Contains(l.Lower, lower.Name) }

func (n *Network) hasAddress(device string) bool {
	return slices.ContainsFunc(n.IPs, func(ip IP) bool { return ip.Device == device && ip.Addresses() })
}
