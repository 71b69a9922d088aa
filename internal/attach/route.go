package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/login"
)

// route is the paths that one TARGET leads to. It may have both paths and an error.
type route struct {
	localport.Link
	paths   []Path
	skipped []error
	err     error
}

func (r *route) add(h *Host, entry login.Target, t config.Target, o Options) {
	if t, err := o.admit(entry, t); err != nil {
		r.skipped = append(r.skipped, err)
	} else {
		r.paths = append(r.paths, h.newPath(r.Link, entry, t))
	}
}

func (h *Host) route(ctx context.Context, t config.Target, o Options) route {
	switch t.Form {
	case config.FormHost:
		return h.discoveredRoute(ctx, t, o)
	case config.FormIOCGUID:
		err := fmt.Errorf("%s can be found only on InfiniBand, where only the kernel frontend works", scanName(t))
		return route{err: errcode.Wrap(errcode.NotFound, err, "On RoCE, name the target as HOST:PORT.")}
	default:
		return h.statedRoute(ctx, t, o)
	}
}

func (h *Host) discoveredRoute(ctx context.Context, t config.Target, o Options) route {
	u := h.discover(ctx, t.Host, t.Host, o.PKey)
	entries, err := o.entriesOf(u, t)
	r := route{Link: u.link, err: err}
	for _, entry := range entries {
		r.add(h, entry, t, o)
	}
	return r
}

// statedRoute needs no discovery, so it also reaches targets without device management.
func (h *Host) statedRoute(ctx context.Context, t config.Target, o Options) (r route) {
	entry, err := o.statedEntry(t)
	if err != nil {
		return route{err: err}
	}
	local, host := h.ports.Ends(t)
	if r.Link, r.err = h.ports.Bind(ctx, local, host); r.err == nil {
		entry.Addr.GID = r.Peer.As16()
		r.add(h, entry, t, o)
	}
	return r
}

func (h *Host) newPath(l localport.Link, entry login.Target, t config.Target) Path {
	id, size, depth := h.identity(t), h.cfg.Login.MessageSize, h.cfg.Session.QueueDepth
	p := Path{
		Address: l.Peer.String(), Local: l.Local, Peer: l.Peer, PKey: entry.Addr.PKey, ServiceID: entry.Service,
		IOCGUID: entry.IOCGUID, IDExt: entry.IDExt, Class: entry.Class, GUID: id.GUID, Ext: id.Extension(entry),
		MessageSize: min(size, cmp.Or(entry.MessageSize, size)), QueueDepth: min(depth, cmp.Or(entry.QueueDepth, depth)), MaxTransfer: h.cfg.Session.MaxTransfer,
	}
	if depth != defaults.QueueDepth {
		p.AskedDepth = depth
	}
	if t.Port != 0 {
		p.Address, p.ServiceID = netip.AddrPortFrom(l.Peer, t.Port).String(), connection.PortService(t.Port)
	}
	for _, key := range slices.Sorted(maps.Keys(t.Options)) {
		switch n := t.Options[key]; key {
		case "queue_size", "max_cmd_per_lun", "target_can_queue":
			p.QueueDepth, p.AskedDepth = min(p.QueueDepth, n), min(cmp.Or(p.AskedDepth, n), n)
		case "max_sect":
			p.MaxTransfer = 512 * min(p.MaxTransfer/512, n)
		case "max_it_iu_size":
			p.MessageSize = min(p.MessageSize, cmp.Or(n, p.MessageSize))
		default:
			h.log.Warn().Str("key", key).Msg("ignoring a key that only the kernel's initiator has")
		}
	}
	return p
}

var errNoGUID = errcode.Wrap(errcode.BadInput, errors.New("the local interface has no MAC address to derive a GUID from"),
	"Choose one with --initiator-guid HEX, and keep it: the target's ACL will name it.")
