package attach

import (
	"context"
	"fmt"
	"net/netip"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/mad"
)

var (
	pathName   = regexp.MustCompile(`^(host|srp)\d+$`)
	deviceName = regexp.MustCompile(`^(sd[a-z]+|(nbd|ublkb)\d+)$`)
)

// Find returns those of all that what names: a path, a device or a TARGET. It fails if there is none.
func (h *Host) Find(ctx context.Context, all []Attachment, what string) ([]Attachment, error) {
	matches, err := h.matcher(ctx, strings.TrimSpace(what))
	if err != nil {
		return nil, err
	}
	var found []Attachment
	for _, a := range all {
		switch ok, certain := matches(a); {
		case ok && !certain:
			return nil, Fail(BadInput, fmt.Errorf("the kernel does not show whether %s leads to %.200s", a.Path, what),
				"Name a path or a device from `srpinit status`.")
		case ok:
			found = append(found, a)
		}
	}
	if len(found) == 0 {
		return nil, Fail(NotFound, fmt.Errorf("%.200s is not attached", what), "`srpinit status` shows what is.")
	}
	return found, nil
}

func (h *Host) matcher(ctx context.Context, what string) (func(Attachment) (ok, certain bool), error) {
	if pathName.MatchString(what) {
		return func(a Attachment) (bool, bool) { return a.Path == what, true }, nil
	}
	if deviceName.MatchString(what) {
		what = "/dev/" + what
	}
	if strings.HasPrefix(what, "/") {
		return func(a Attachment) (bool, bool) {
			return a.Socket == filepath.Clean(what) || slices.ContainsFunc(a.Disks, func(d Disk) bool {
				return d.Device != "" && h.driver.Block(d.Device).Underlies(h.driver.Block(what))
			}), true
		}, nil
	}
	if host, port, _ := config.ParseHost(what); port == 0 {
		if addr, err := netip.ParseAddr(host); err == nil { // any RDMA-CM port
			return func(a Attachment) (bool, bool) {
				return h.leadsTo(a, config.Target{Form: config.FormHost, Host: host}, addr), a.Address != ""
			}, nil
		}
	}
	t, err := config.ParseTarget(what)
	if err != nil {
		return nil, Fail(BadInput, err, "Name a TARGET as for login, a device such as /dev/sdb, or a path from `srpinit status` such as host3.")
	}
	var peer netip.Addr
	if t.Port != 0 {
		if peer, err = h.resolve(ctx, t.Host); err != nil {
			return nil, err
		}
	}
	return func(a Attachment) (bool, bool) { return h.leadsTo(a, t, peer), t.Port == 0 || a.Address != "" }, nil
}

// leadsTo reports whether a is a path to t, in all that t states.
func (h *Host) leadsTo(a Attachment, t config.Target, peer netip.Addr) bool {
	switch {
	case t.Form != config.FormHost && a.IOCGUID != t.IOCGUID:
		return false
	case t.Form == config.FormIOCGUID:
		return true
	case t.Form != config.FormHost && a.IDExt != t.IDExt:
		return false
	}
	return h.holder(a).leadsTo(a, t, netip.AddrPortFrom(peer, t.Port))
}

func (residentHolder) leadsTo(a Attachment, t config.Target, dest netip.AddrPort) bool {
	return slices.ContainsFunc(a.Paths, func(p Path) bool {
		return (p.Address == dest.String() || t.Port == 0 && (p.Peer.As16() == t.DGID || p.Peer == dest.Addr())) &&
			(t.InitiatorExt == nil || *t.InitiatorExt == p.Ext) && (!t.Source.IsValid() || t.Source == p.Local)
	})
}

func (h kernelHolder) leadsTo(a Attachment, t config.Target, dest netip.AddrPort) bool {
	s := a.kernel
	switch {
	case t.InitiatorExt != nil && !s.HasExt(*t.InitiatorExt):
		return false
	case t.Host == "":
		return s.DGID == t.DGID && (t.PKey == 0 || t.PKey.Partition() == s.PKey.Partition()) && (t.SGID == mad.GID{} || t.SGID == s.SGID)
	}
	if owner := h.owner(t.Source); t.Source.IsValid() && (owner == nil || owner.port() != s.Port) {
		return false
	}
	return s.MayLeadTo(dest)
}

// FindEntry returns those of all that a config file's target leads to. It fails if there is none.
func (h *Host) FindEntry(ctx context.Context, all []Attachment, e config.Entry) (found []Attachment, err error) {
	all = slices.DeleteFunc(slices.Clone(all), func(a Attachment) bool { return e.IDExt != nil && *e.IDExt != a.IDExt })
	for _, address := range e.Addresses {
		more, _ := h.Find(ctx, all, address)
		for _, a := range more {
			if !slices.ContainsFunc(found, func(b Attachment) bool { return a.Path == b.Path }) {
				found = append(found, a)
			}
		}
	}
	if len(found) == 0 {
		return nil, Fail(NotFound, fmt.Errorf("%.200s is not attached", e.Name), "`srpinit status` shows what is.")
	}
	return found, nil
}
