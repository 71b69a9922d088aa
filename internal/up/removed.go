package up

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
)

// A userspace session keeps its paths until it ends. This file tells which of them the config file no longer wants.

// portsByAddress has, for addresses of the file, the target ports of a userspace session that each leads to.
type portsByAddress map[string][]string

// portsOf returns those of a for some of e's addresses. It may look host names up.
func portsOf(
	ctx context.Context, host *attach.Host, e config.Entry, addresses []string, a backend.Attachment,
) portsByAddress {
	var singles []backend.Attachment
	for i, p := range a.Paths {
		single := a
		single.Name, single.Address, single.Paths = fmt.Sprint(a.Name, "/", i), p.Address, a.Paths[i:i+1]
		singles = append(singles, single)
	}
	ports := make(portsByAddress)
	for _, address := range addresses {
		for _, single := range reachedBy(ctx, host, e, address, singles) {
			ports[address] = append(ports[address], single.Address)
		}
	}
	return ports
}

// portsOfEach returns those of each of e's sessions, by its key.
func portsOfEach(
	ctx context.Context, host *attach.Host, e config.Entry, sessions []backend.Attachment,
) map[string]portsByAddress {
	all := make(map[string]portsByAddress)
	for _, a := range sessions {
		all[a.Key()] = portsOf(ctx, host, e, e.Addresses, a)
	}
	return all
}

// with returns known and found together, without the addresses that lead to none of the paths.
func (known portsByAddress) with(found portsByAddress, paths []ends) portsByAddress {
	all := make(portsByAddress)
	maps.Copy(all, known)
	maps.Copy(all, found)
	maps.DeleteFunc(all, func(_ string, ports []string) bool {
		return !slices.ContainsFunc(paths, func(e ends) bool { return slices.Contains(ports, e.Target) })
	})
	return all
}

// removed returns the ports that none of addresses leads to, in order.
func (known portsByAddress) removed(addresses []string) []string {
	ports := slices.Concat(slices.Collect(maps.Values(known))...)
	for _, address := range addresses {
		ports = slices.DeleteFunc(ports, func(port string) bool { return slices.Contains(known[address], port) })
	}
	slices.Sort(ports)
	return slices.Compact(ports)
}

// removedPorts returns the target ports that the paths have only because of addresses that e no longer has.
func removedPorts(
	ctx context.Context, host *attach.Host, e config.Entry, paths map[string]pathRecord, sessions []backend.Attachment,
) map[string][]string {
	removed := make(map[string][]string)
	for key, p := range paths {
		ports := p.Ports.removed(e.Addresses)
		i := slices.IndexFunc(sessions, p.matcher(key))
		if len(ports) > 0 && i >= 0 { // a new address may be another name for the same port
			fresh := slices.DeleteFunc(slices.Clone(e.Addresses), func(address string) bool { return p.Ports[address] != nil })
			ports = p.Ports.with(portsOf(ctx, host, e, fresh, sessions[i]), p.Ends).removed(e.Addresses)
		}
		removed[key] = ports
	}
	return removed
}

// removedSteps returns a step for each path that a session keeps, although the file no longer has its address.
func (s *survey) removedSteps(ctx context.Context) (steps []Step) {
	for _, e := range s.Desired.Targets {
		removed := removedPorts(ctx, s.host, e, s.record.named(e.Name).Paths, s.sessions)
		for _, a := range s.sessions {
			for _, port := range removed[a.Key()] {
				err := fmt.Errorf("the file no longer has this address, but %s may use it until `srpinit down`", a.Name)
				steps = append(steps, Step{Name: e.Name, Action: Skip, Source: port, Errs: []error{err}})
			}
		}
	}
	return steps
}
