package attach

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// Unit is what discovery found at one RoCE host.
type Unit struct {
	// Controllers holds only SRP services, and only controllers that have any.
	Controllers []ioc.Controller
	// Err says what could not be read. It is set if Controllers is empty.
	Err error
	// Port names the local port, if it is the kernel's.
	Port string
	Peer netip.Addr

	link localport.Link
}

// GID returns the host's address.
func (u Unit) GID() mad.GID { return u.Peer.As16() }

// parallelHosts is our choice: up to that many silent hosts cost one timeout together.
const parallelHosts = 256

// Discover asks hosts for their SRP services, all at once, through
// the kernel or the resident service where that owns the local port. The results are in the same order.
func (h *Host) Discover(ctx context.Context, hosts []string) []Unit {
	return fanout.Map(parallelHosts, hosts, func(host string) Unit {
		l, err := h.ports.Route(ctx, netip.Addr{}, host)
		switch {
		case err != nil:
			return Unit{}.finish(host, nil, err)
		case l.Adapter != nil:
			return h.discoverByKernel(ctx, l, host, 0)
		}
		u := h.discover(ctx, l.Peer.String(), host, 0)
		if kind := errcode.Of(u.Err); kind == errcode.InUse && h.resident != nil {
			if units := h.resident.Discover(ctx, []string{host}); len(units) == 1 {
				return units[0]
			}
		}
		return u
	})
}

// discover asks through our own RoCE. name is what the user called address.
func (h *Host) discover(ctx context.Context, address, name string, pkey mad.PKey) Unit {
	l, err := h.ports.Bind(ctx, netip.Addr{}, address)
	u := Unit{Peer: l.Peer, link: l}
	if err != nil {
		return u.finish(name, nil, err)
	}
	controllers, err := ioc.Query(ctx, l.Endpoint.MAD(), mad.Addr{GID: u.GID(), PKey: pkey})
	return u.finish(name, controllers, err)
}

// discoverByKernel opens the device for each host, because one that is absent holds a descriptor up.
func (h *Host) discoverByKernel(ctx context.Context, l localport.Link, host string, pkey mad.PKey) Unit {
	u := Unit{Port: l.Adapter.String(), Peer: l.Peer}
	if !l.Adapter.RoCE {
		return u.finish(host, nil, errcode.Wrap(errcode.BadInput, fmt.Errorf("it is behind the InfiniBand port %v, where discovery does not go by IP address", l.Adapter),
			"Use `srpinit list` without a host. To log in by RDMA CM, name the target as id_ext=HEX,ioc_guid=HEX,dest=HOST:PORT."))
	}
	var controllers []ioc.Controller
	var err error
	unopened := h.ports.UseMADs(ctx, l, func(mads *mad.Engine) {
		controllers, err = ioc.Query(ctx, mads, mad.Addr{GID: u.GID(), PKey: pkey})
	})
	if unopened != nil {
		return u.finish(host, nil, unopened)
	}
	switch {
	case errors.Is(err, syscall.ETIMEDOUT), errors.Is(err, syscall.ENODATA):
		err = errcode.Wrap(errcode.TimedOut, fmt.Errorf("no answer from %v: the kernel finds no such neighbour", l.Peer), errcode.CheckPeer)
	case errors.Is(err, mad.ErrTimeout) && l.Peer.Is4():
		err = errcode.Wrap(errcode.TimedOut, err, errcode.CheckPeer+" Over IPv4 the kernel drops the answers of some targets: "+
			"use IPv6, or name the target as id_ext=HEX,ioc_guid=HEX,dest=HOST:PORT.")
	}
	return u.finish(host, controllers, err)
}

func (u Unit) finish(host string, controllers []ioc.Controller, err error) Unit {
	for _, c := range controllers {
		if c.Services = slices.DeleteFunc(c.Services, func(s ioc.Service) bool { return !s.SRP }); len(c.Services) > 0 {
			u.Controllers = append(u.Controllers, c)
		}
	}
	if err == nil && len(u.Controllers) == 0 {
		err = errcode.Wrap(errcode.NotFound, errors.New("the host answers, but has no SRP service"), "Check the target's configuration.")
	}
	if err != nil {
		u.Err = fmt.Errorf("discover %s: %w", host, errcode.OnRoCE(err))
	}
	return u
}

// AddTargetLine returns what ibsrpdm -c prints for a service. It keeps the target's own spelling of
// id_ext, and states the size of its messages if those of a loaded ib_srp would be too large.
// The options, each KEY=VALUE, go where srp_daemon puts its own.
func (h *Host) AddTargetLine(t ioc.Target, options ...string) string {
	c := t.Controller
	_, idExt, _ := srp.ParseServiceName(t.Service.Name)
	line := fmt.Sprintf("id_ext=%s,ioc_guid=%v,dgid=%v,pkey=%04x,service_id=%v", idExt, c.GUID, t.Addr.GID, uint16(t.Addr.PKey), t.Service.ID)
	if c.Class != ioc.ClassSRP {
		line += fmt.Sprintf(",io_class=%04x", uint16(c.Class))
	}
	for _, option := range options {
		line += "," + option
	}
	if h.maxImmediateData() > c.MessageSize && !strings.Contains(line, ",max_it_iu_size=") {
		line += fmt.Sprintf(",max_it_iu_size=%d", c.MessageSize)
	}
	return line
}
