package resolve

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/localport"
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
}

// GID returns the host's address.
func (u Unit) GID() mad.GID { return u.Peer.As16() }

// Discover asks a RoCE host for its SRP services, through the kernel's port if that has the local address
// and RoCEv2, or is the user's choice.
func (r *Resolver) Discover(ctx context.Context, host string) Unit {
	l, err := r.ports.Route(ctx, netip.Addr{}, host)
	if err != nil {
		return Unit{Err: discoveryError(host, err)}
	}
	if l.Adapter == nil || l.Adapter.LacksRoCEv2() && !r.ports.Via().IsPort() {
		l, err = r.ports.Bind(ctx, netip.Addr{}, l.Peer.String())
		if err != nil {
			return Unit{Peer: l.Peer, Err: discoveryError(host, err)}
		}
	}
	return r.query(ctx, l, host, 0)
}

// DiscoverOn is [Resolver.Discover] for the peer of a link that has an adapter or an endpoint.
func (r *Resolver) DiscoverOn(ctx context.Context, l localport.Link) Unit {
	return r.query(ctx, l, l.Peer.String(), 0)
}

// query asks the peer of l, which the user has called host. Only srpinit's own endpoint can choose the partition.
func (r *Resolver) query(ctx context.Context, l localport.Link, host string, pkey mad.PKey) Unit {
	u := Unit{Peer: l.Peer}
	var controllers []ioc.Controller
	var err error
	if l.Adapter == nil {
		controllers, err = ioc.Query(ctx, l.Endpoint.MAD(), mad.Addr{GID: u.GID(), PKey: pkey})
		if err != nil && r.ports.UsesIWARP(l.Local) {
			err = errcode.OnTimeout(err, "Check the address, and that the target is up. "+errcode.StateIDs)
		}
	} else {
		u.Port = l.Adapter.String()
		controllers, err = r.queryByAdapter(ctx, l)
	}
	for _, c := range controllers {
		c.Services = slices.DeleteFunc(c.Services, func(s ioc.Service) bool { return !s.SRP })
		if len(c.Services) > 0 {
			u.Controllers = append(u.Controllers, c)
		}
	}
	if err == nil && len(u.Controllers) == 0 {
		err = errors.New("the host answers, but has no SRP service")
		err = errcode.Wrap(errcode.NotFound, err, "Check the target's configuration.")
	}
	if err != nil {
		u.Err = discoveryError(host, err)
	}
	return u
}

func (r *Resolver) queryByAdapter(ctx context.Context, l localport.Link) (controllers []ioc.Controller, err error) {
	const byIDs = "name the target as id_ext=HEX,ioc_guid=HEX,dest=HOST:PORT."
	if !l.Adapter.RoCE {
		err := fmt.Errorf("it is behind the InfiniBand port %v, where discovery does not go by IP address", l.Adapter)
		return nil, errcode.Wrap(errcode.BadInput, err, "Use `srpinit list` without a host. To log in by RDMA CM, "+byIDs)
	}
	if l.Adapter.IsIWARP() {
		return nil, errcode.Wrap(errcode.BadInput, fmt.Errorf("it is behind the iWARP port %v", l.Adapter), errcode.StateIDs)
	}
	openErr := r.ports.UseMADs(ctx, l, func(mads *mad.Engine) {
		controllers, err = ioc.Query(ctx, mads, mad.Addr{GID: l.Peer.As16()})
	})
	switch {
	case openErr != nil:
		return nil, openErr
	case errors.Is(err, syscall.ETIMEDOUT), errors.Is(err, syscall.ENODATA):
		err = fmt.Errorf("no answer from %v: the kernel finds no such neighbour", l.Peer)
		err = errcode.Wrap(errcode.TimedOut, err, l.Adapter.CheckPeerHint())
	case l.Adapter.Transport() == localport.RoCEv1:
		err = errcode.OnTimeout(err, l.Adapter.CheckPeerHint())
	case errors.Is(err, mad.ErrTimeout) && l.Peer.Is4():
		err = errcode.Wrap(errcode.TimedOut, err,
			errcode.CheckPeer+" Over IPv4 the kernel drops the answers of some targets: use IPv6, or "+byIDs)
	}
	return controllers, err
}

func discoveryError(host string, err error) error {
	return fmt.Errorf("discover %s: %w", host, errcode.OnRoCE(err))
}
