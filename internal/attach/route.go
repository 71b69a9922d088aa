package attach

import (
	"cmp"
	"errors"
	"maps"
	"net/netip"
	"slices"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/defaults"
)

func (h *Host) newPath(route resolve.Route) Path {
	l, entry, t := route.Link, route.Entry, route.Target
	id, size, depth := route.Identity, h.cfg.Login.MessageSize, h.cfg.Session.QueueDepth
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
