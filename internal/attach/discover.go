package attach

import (
	"context"
	"fmt"
	"strings"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/ioc"
)

// Discover asks hosts for their SRP services, all at once. It goes through the daemon where that has the local port.
// The results are in the same order.
func (h *Host) Discover(ctx context.Context, hosts []string) []resolve.Unit {
	return fanout.Map(resolve.ParallelHosts, hosts, func(host string) resolve.Unit {
		u := h.Resolver.Discover(ctx, host)
		if u.Port != "" || errcode.Of(u.Err) != errcode.InUse || h.resident == nil {
			return u
		}
		if units := h.resident.Discover(ctx, []string{host}); len(units) == 1 {
			return units[0]
		}
		return u
	})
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
