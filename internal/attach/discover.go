package attach

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/srpinit/srpinit/internal/fanout"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// Unit is what discovery found at one host.
type Unit struct {
	// Controllers holds only SRP services, and only controllers that have any.
	Controllers []ioc.Controller
	// Err says what could not be read. It is set if Controllers is empty.
	Err error

	link
}

// GID returns the host's address.
func (u Unit) GID() mad.GID { return u.peer.As16() }

// parallelHosts is our choice: up to that many silent hosts cost one timeout together.
const parallelHosts = 256

// Discover asks hosts for their SRP services, all at once. The results are in the same order.
func (h *Host) Discover(ctx context.Context, hosts []string) []Unit {
	return fanout.Map(parallelHosts, hosts, func(host string) Unit { return h.discover(ctx, host, 0) })
}

func (h *Host) discover(ctx context.Context, host string, pkey mad.PKey) (u Unit) {
	defer func() {
		if u.Err != nil {
			u.Err = fmt.Errorf("discover %s: %w", host, u.Err)
		}
	}()
	if u.link, u.Err = h.link(ctx, netip.Addr{}, host); u.Err != nil {
		return u
	}
	controllers, err := ioc.Query(ctx, u.endpoint.MAD(), mad.Addr{GID: u.GID(), PKey: pkey})
	for _, c := range controllers {
		if c.Services = slices.DeleteFunc(c.Services, func(s ioc.Service) bool { return !s.SRP }); len(c.Services) > 0 {
			u.Controllers = append(u.Controllers, c)
		}
	}
	if u.Err = err; err == nil && len(u.Controllers) == 0 {
		u.Err = Fail(NotFound, errors.New("the host answers, but has no SRP service"), "Check the target's configuration.")
	}
	return u
}
