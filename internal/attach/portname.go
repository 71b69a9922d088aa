package attach

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/hexid"
	"github.com/srpinit/srpinit/mad"
)

// ends is the local port and the target port of a path, as status prints them.
type ends struct{ local, target string }

func (e ends) has(port string) bool { return e.local == port || e.target == port }

// endsOf returns those of each of a session's paths.
func endsOf(a backend.Attachment) (all []ends) {
	if len(a.Paths) == 0 {
		return []ends{{a.Port, a.Address}}
	}
	for _, p := range a.Paths {
		all = append(all, ends{p.LocalPort(), p.Address})
	}
	return all
}

// usesPort reports whether one of a's paths has that local port or target port.
func usesPort(a backend.Attachment, port string) bool {
	return slices.ContainsFunc(endsOf(a), func(e ends) bool { return e.has(port) })
}

// PortsOf returns the local ports and the target ports of some sessions, as status prints them.
func PortsOf(sessions []backend.Attachment) (ports []string) {
	for _, a := range sessions {
		for _, e := range endsOf(a) {
			ports = append(ports, e.local, e.target)
		}
	}
	return distinct(ports)
}

func distinct(ports []string) []string {
	ports = slices.Compact(slices.Sorted(slices.Values(ports)))
	return slices.DeleteFunc(ports, func(port string) bool { return port == "" })
}

// findPort returns the port that text names, as status prints it.
func (h *Host) findPort(
	ctx context.Context, text string, all []backend.Attachment, drains resolve.DrainTable,
) (string, error) {
	known := PortsOf(all)
	for _, d := range drains {
		known = append(known, d.Port)
	}
	for _, p := range drains.Paths() {
		known = append(known, p.LocalPort, p.TargetPort)
	}
	known = distinct(known)
	found := h.matchPorts(ctx, text, known)
	if len(found) == 0 { // a local port may have lost all its sessions
		found = h.matchPorts(ctx, text, h.adapterNames())
	}
	next := "No session is attached."
	if len(known) > 0 {
		next = fmt.Sprintf("The ports are %.1000s.", strings.Join(known, ", "))
	}
	switch {
	case namesController(text, all, drains):
		err := fmt.Errorf("%.200s names a controller, which may have several ports", text)
		return "", errcode.Wrap(errcode.BadInput, err, next)
	case len(found) == 0:
		return "", errcode.Wrap(errcode.NotFound, fmt.Errorf("no path has the port %.200q", text), next)
	case len(found) > 1:
		return "", severalPortsError(text, found)
	}
	return found[0], nil
}

func severalPortsError(text string, found []string) error {
	return errcode.Wrap(errcode.BadInput, fmt.Errorf("%.200s names several ports", text),
		fmt.Sprintf("Name one of %.1000s.", strings.Join(found, ", ")))
}

func (h *Host) adapterNames() (names []string) {
	for _, a := range h.Ports.Adapters() {
		names = append(names, a.String())
	}
	return names
}

// guidOf reads a whole GUID.
func guidOf(text string) (mad.GUID, bool) {
	guid, err := hexid.Parse[mad.GUID](text)
	return guid, err == nil && len(hexid.Digits(text)) == 16
}

// namesController reports whether text is a controller's GUID. Linux's target gives its first port the same one.
func namesController(text string, all []backend.Attachment, drains resolve.DrainTable) bool {
	guid, isGUID := guidOf(text)
	attached := slices.ContainsFunc(all, func(a backend.Attachment) bool { return a.IOCGUID == guid })
	drained := slices.ContainsFunc(drains.Paths(), func(p resolve.DrainedPath) bool { return p.IOCGUID == guid })
	return isGUID && (attached || drained)
}

// matchPorts returns those of some ports that text names. A port's whole name wins over a part of another's,
// such as an IP address without its port.
func (h *Host) matchPorts(ctx context.Context, text string, ports []string) []string {
	text = strings.TrimSpace(text)
	if slices.Contains(ports, text) {
		return []string{text}
	}
	name := h.readPortName(ctx, text)
	var whole, partly []string
	for _, port := range ports {
		switch {
		case name.is(port):
			whole = append(whole, port)
		case name.isPartOf(port):
			partly = append(partly, port)
		}
	}
	if len(whole) > 0 {
		return whole
	}
	return partly
}

// portName is all that a name given for a port may stand for.
type portName struct {
	text string
	guid mad.GUID
	// addr is an IP address or a GID, and dest is valid if it came with a port.
	addr netip.Addr
	dest netip.AddrPort
	// adapter is the local port that has guid or addr.
	adapter *localport.Adapter
}

func (h *Host) readPortName(ctx context.Context, text string) portName {
	name := portName{text: text}
	guid, isGUID := guidOf(text)
	addr, isAddr := bareAddress(text)
	host, port, err := config.ParseHost(text)
	switch {
	case isGUID:
		name.guid = guid
	case isAddr:
		name.addr, name.adapter = addr, h.Ports.Owner(addr)
	case err == nil && port != 0 && !h.isAdapter(host):
		addr, _ := h.Ports.LookUp(ctx, host) // an unknown host is no port
		name.dest = netip.AddrPortFrom(addr, port)
	}
	for _, a := range h.Ports.Adapters() {
		if name.hasGID(a.GID) {
			name.adapter = &a
		}
	}
	return name
}

func (h *Host) isAdapter(device string) bool {
	return slices.ContainsFunc(h.Ports.Adapters(), func(a localport.Adapter) bool {
		return strings.EqualFold(a.Device, device)
	})
}

func (n portName) hasGID(gid mad.GID) bool {
	return n.guid != 0 && n.guid == gid.GUID() || n.addr.IsValid() && n.addr.As16() == gid
}

// is reports whether n is another spelling of a port.
func (n portName) is(port string) bool {
	if strings.EqualFold(strings.Replace(n.text, "/", ":", 1), port) || n.adapter != nil && n.adapter.String() == port {
		return true
	}
	if addr, err := netip.ParseAddr(port); err == nil {
		return n.hasAddr(addr)
	}
	gid, err := hexid.GID(port)
	return err == nil && n.hasGID(gid) || n.dest.IsValid() && n.dest.String() == port
}

func (n portName) hasAddr(addr netip.Addr) bool {
	return n.addr == addr || n.addr == addr.WithZone("")
}

// isPartOf reports whether n is the adapter of a local port, or the IP address of a target port.
func (n portName) isPartOf(port string) bool {
	if dest, err := netip.ParseAddrPort(port); err == nil {
		return n.hasAddr(dest.Addr())
	}
	device, number, _ := strings.Cut(port, ":")
	return number != "" && !strings.Contains(number, ":") && strings.EqualFold(device, n.text)
}
