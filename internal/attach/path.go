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
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/session"
)

// path is one way to a service entry, with all that a login needs.
type path struct {
	address  string // as a user would name it
	endpoint *roce.Endpoint
	target   login.Target
	identity login.Identity
	login    login.Config
	session  session.Config
	luns     []uint64
	failure  error // of the last attempt
}

// route is the paths that one TARGET leads to. It may have both paths and an error.
type route struct {
	link
	paths []path
	err   error
}

func (h *Host) route(ctx context.Context, t config.Target, o Options) route {
	switch t.Form {
	case config.FormHost:
		return h.discoveredRoute(ctx, t, o)
	case config.FormIOCGUID:
		return route{err: Fail(NotFound, fmt.Errorf("controller %v can be found only on InfiniBand, where only the kernel frontend works", t.IOCGUID),
			"On RoCE, name the target as HOST:PORT.")}
	default:
		return h.statedRoute(ctx, t, o)
	}
}

func (h *Host) discoveredRoute(ctx context.Context, t config.Target, o Options) route {
	u := h.discover(ctx, t.Host, t.Host, o.PKey)
	entries, err := o.entriesOf(u, t)
	r := route{link: u.link, err: err}
	for _, entry := range entries {
		r.paths = append(r.paths, h.newPath(u.link, entry, t, o))
	}
	return r
}

// statedRoute needs no discovery, so it also reaches targets without device management.
func (h *Host) statedRoute(ctx context.Context, t config.Target, o Options) (r route) {
	entry, err := o.statedEntry(t)
	if err != nil {
		return route{err: err}
	}
	local := t.Source
	if t.SGID != (mad.GID{}) && !h.via.addr.IsValid() {
		local = netip.AddrFrom16(t.SGID).Unmap()
	}
	host := cmp.Or(t.Host, netip.AddrFrom16(t.DGID).Unmap().String())
	if r.link, r.err = h.link(ctx, local, host); r.err == nil {
		r.paths = []path{h.newPath(r.link, entry, t, o)}
	}
	return r
}

func (h *Host) newPath(l link, entry login.Target, t config.Target, o Options) path {
	p := path{
		address: l.peer.String(), endpoint: l.endpoint, target: entry,
		identity: h.identity(t), login: h.cfg.Login, session: h.cfg.Session, luns: o.luns(t),
	}
	if p.target.Addr.GID = l.peer.As16(); t.Port != 0 {
		p.address, p.target.Service = netip.AddrPortFrom(l.peer, t.Port).String(), connection.PortService(t.Port)
	}
	for _, key := range slices.Sorted(maps.Keys(t.Options)) {
		switch n := t.Options[key]; key {
		case "queue_size", "max_cmd_per_lun", "target_can_queue":
			p.session.QueueDepth = min(p.session.QueueDepth, n)
		case "max_sect":
			p.session.MaxTransfer = 512 * min(p.session.MaxTransfer/512, n)
		case "max_it_iu_size":
			p.login.MessageSize = min(p.login.MessageSize, cmp.Or(n, p.login.MessageSize))
		default:
			h.log.Warn().Str("key", key).Msg("ignoring a key that only the kernel's initiator has")
		}
	}
	return p
}

var errNoGUID = Fail(BadInput, errors.New("the local interface has no MAC address to derive a GUID from"),
	"Choose one with --initiator-guid HEX, and keep it: the target's ACL will name it.")
