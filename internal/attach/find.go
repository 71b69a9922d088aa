package attach

import (
	"context"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/hexid"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

var (
	pathName   = lazyregexp.New(`^(host|srp)\d+$`)
	deviceName = lazyregexp.New(`^(sd[a-z]+|(nbd|ublkb)\d+)$`)
	wwidName   = lazyregexp.New(`(?i)^(wwid=.*|t10\..*|(naa\.|3)6[0-9a-f]{31})$`)
)

// matcher reports whether a name fits a session, and whether the session shows enough to be sure.
type matcher func(backend.Attachment) (ok, certain bool)

// Find returns those of all that what names: a path, a device, a WWID or a TARGET. It fails if there is none.
func (h *Host) Find(ctx context.Context, all []backend.Attachment, what string) ([]backend.Attachment, error) {
	what = strings.TrimSpace(what)
	if matches := h.localMatcher(what); matches != nil {
		return matches.apply(all, what)
	}
	byDisk := slices.DeleteFunc(slices.Clone(all), func(a backend.Attachment) bool { return !hasDisk(a, what) })
	byTarget, err := h.findTarget(ctx, all, what)
	switch {
	case len(byDisk) == 0 && len(byTarget) == 0 && wwidName.MatchString(what):
		return nil, backend.NotAttached(what)
	case len(byDisk) == 0:
		return byTarget, err
	case len(byTarget) > 0 && !slices.EqualFunc(byDisk, byTarget, sameName):
		return nil, errcode.Wrap(errcode.BadInput, fmt.Errorf("%.200s names both a disk and a target", what), namePath)
	}
	return byDisk, nil
}

const namePath = "Name a path or a device from `srpinit status`."

func sameName(a, b backend.Attachment) bool { return a.Name == b.Name }

// hasDisk reports whether a has a disk with a WWID, as status, a mount's source or multipath spells it.
func hasDisk(a backend.Attachment, wwid string) bool {
	wwid = strings.TrimPrefix(strings.ToLower(wwid), "wwid=")
	spells := func(own string) bool {
		own = strings.ToLower(own)
		kind, designator, _ := strings.Cut(own, ".")
		return designator != "" && slices.Contains([]string{own, designator, multipathTypes[kind] + designator}, wwid)
	}
	return slices.ContainsFunc(a.Disks, func(d backend.Disk) bool { return spells(d.WWID) || spells(d.OtherWWID) })
}

// multipathTypes has the digit that multipath puts in place of a WWID's type.
var multipathTypes = map[string]string{"t10": "1", "eui": "2", "naa": "3"}

func (matches matcher) apply(all []backend.Attachment, what string) ([]backend.Attachment, error) {
	var found []backend.Attachment
	for _, a := range all {
		switch ok, certain := matches(a); {
		case ok && !certain:
			err := fmt.Errorf("the kernel does not show whether %s leads to %.200s", a.Name, what)
			return nil, errcode.Wrap(errcode.BadInput, err, namePath)
		case ok:
			found = append(found, a)
		}
	}
	if len(found) == 0 {
		return nil, backend.NotAttached(what)
	}
	return found, nil
}

// localMatcher returns the matcher for a path, a device or a socket, and nil for any other name.
func (h *Host) localMatcher(what string) matcher {
	if pathName.MatchString(what) {
		return func(a backend.Attachment) (bool, bool) { return a.Name == what, true }
	}
	if deviceName.MatchString(what) {
		what = "/dev/" + what
	}
	if !strings.HasPrefix(what, "/") {
		return nil
	}
	return func(a backend.Attachment) (bool, bool) {
		return a.Socket == filepath.Clean(what) || slices.ContainsFunc(a.Disks, func(d backend.Disk) bool {
			return d.Device != "" && h.Driver.Block(d.Device).Underlies(h.Driver.Block(what))
		}), true
	}
}

// findTarget returns those of all that lead to a TARGET, or to an IP address on any RDMA-CM port.
func (h *Host) findTarget(ctx context.Context, all []backend.Attachment, what string) ([]backend.Attachment, error) {
	t, err := config.ParseTarget(what)
	if t.Form == config.FormIOCGUID {
		named, err := selectNamed(all, t)
		if len(named) > 0 || err != nil {
			return named, err
		}
		if joined := withJoinedController(all, t); len(joined) > 0 {
			return joined, nil
		}
	}
	addr, isAddr := bareAddress(what)
	switch {
	case isAddr:
		t = config.Target{Form: config.FormHost, Host: addr.String()}
	case err != nil:
		return nil, h.explainName(what, err)
	case t.Form == config.FormIOCGUID:
		return nil, backend.NotAttached(what)
	case t.Port != 0:
		addr, err = h.Ports.LookUp(ctx, t.Host)
		if err != nil {
			return nil, err
		}
	}
	return matcher(func(a backend.Attachment) (bool, bool) {
		return h.LeadsTo(a, t, addr), t.Host == "" || a.Address != ""
	}).apply(all, what)
}

// withJoinedController returns the userspace sessions that have a path to the controller which t names.
func withJoinedController(all []backend.Attachment, t config.Target) []backend.Attachment {
	return slices.DeleteFunc(slices.Clone(all), func(a backend.Attachment) bool {
		return !slices.ContainsFunc(a.Paths, func(p backend.Path) bool { return p.IOCGUID == t.IOCGUID })
	})
}

// bareAddress reads an IP address that has no port. On RoCE, a GID is one.
func bareAddress(what string) (netip.Addr, bool) {
	if len(hexid.Digits(what)) == 16 { // a GUID's eight bytes with colons would pass for IPv6
		return netip.Addr{}, false
	}
	if gid, err := hexid.GID(what); err == nil {
		return netip.AddrFrom16(gid).Unmap(), true
	}
	host, port, _ := config.ParseHost(what)
	addr, err := netip.ParseAddr(host)
	return addr, err == nil && port == 0
}

// LeadsTo reports whether a is a path to t, in all that t states.
func (h *Host) LeadsTo(a backend.Attachment, t config.Target, peer netip.Addr) bool {
	if t.Form != config.FormHost && !a.HasService(t.IOCGUID, t.IDExt) {
		return false
	}
	return h.backendOf(a).LeadsTo(a, t, netip.AddrPortFrom(peer, t.Port))
}

// FindEntry returns those of all that a config file's target leads to. It fails if there is none.
func (h *Host) FindEntry(
	ctx context.Context, all []backend.Attachment, e config.Entry,
) (found []backend.Attachment, err error) {
	all = slices.DeleteFunc(slices.Clone(all), func(a backend.Attachment) bool { return !a.HasIDExt(e.IDExt) })
	for _, address := range e.Addresses {
		more, _ := h.findTarget(ctx, all, strings.TrimSpace(address))
		for _, a := range more {
			if !slices.ContainsFunc(found, func(b backend.Attachment) bool { return a.Name == b.Name }) {
				found = append(found, a)
			}
		}
	}
	if len(found) == 0 {
		return nil, backend.NotAttached(e.Name)
	}
	return found, nil
}

// selectNamed is [resolve.SelectNamed] for sessions. A userspace session has the names of all its paths on InfiniBand.
func selectNamed(all []backend.Attachment, t config.Target) (named []backend.Attachment, err error) {
	type name struct {
		resolve.Names
		session int
	}
	var names []name
	for i, a := range all {
		names = append(names, name{resolve.Names{Controller: a.IOCGUID, IDExt: a.IDExt, Port: kernel.SessionOf(a).DGID}, i})
		for _, p := range a.Paths {
			if p.OnFabric() {
				names = append(names, name{resolve.Names{Controller: p.IOCGUID, IDExt: p.IDExt, Port: p.Peer.As16()}, i})
			}
		}
	}
	names, err = resolve.SelectNamed(names, func(n name) resolve.Names { return n.Names }, t)
	for _, n := range slices.CompactFunc(names, func(a, b name) bool { return a.session == b.session }) {
		named = append(named, all[n.session])
	}
	return named, err
}
