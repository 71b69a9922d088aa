package user

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/user/join"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

// surveyTime is our choice: the longest that one scan for a join may take.
const surveyTime = 6 * time.Second

// candidate is a planned nexus that may be joined with others.
type candidate struct {
	*backend.Nexus
	// attached is the session that already has its port IDs, or nil.
	attached *Session
	service  join.Service
	// failure is why no login has worked.
	failure error
}

// join merges the nexuses that lead to the same disks, and keeps their order. It looks at a service only if another may
// have its disks. It leaves out those that it cannot look at, since a later login could give a disk a second device.
func (b *Backend) join(
	ctx context.Context, candidates []*candidate, vouched bool,
) (joined []*backend.Nexus, unseen []*candidate) {
	related := func(a, c *candidate) bool {
		fresh := a.attached == nil || c.attached == nil
		joinable := vouched || a.service.Controller == c.service.Controller
		return a != c && fresh && joinable && !twoInitiators(a.Nexus, c.Nexus)
	}
	compared := slices.DeleteFunc(slices.Clone(candidates), func(c *candidate) bool {
		return !slices.ContainsFunc(candidates, func(other *candidate) bool { return related(c, other) })
	})
	ctx, cancel := errcode.WithShare(ctx, 2) // a silent service must leave time to log in to the others
	defer cancel()
	fanout.Map(resolve.ParallelHosts, compared, func(c *candidate) error {
		c.failure = b.describe(ctx, c)
		return nil
	})

	// A session keeps its name and its numbers, so it leads.
	leaders := slices.DeleteFunc(slices.Clone(compared), func(c *candidate) bool { return c.attached == nil })
	merged := make(map[*candidate]bool)
	for _, c := range compared {
		if c.attached != nil || c.failure != nil {
			continue
		}
		for _, leader := range leaders {
			merged[c] = merged[c] || related(leader, c) && leader.take(c, vouched)
		}
		if !merged[c] {
			c.failure = checkApart(c, leaders, vouched)
		}
		if !merged[c] && c.failure == nil {
			leaders = append(leaders, c)
		}
	}
	for _, c := range candidates {
		if c.failure != nil {
			unseen = append(unseen, c)
		} else if !merged[c] {
			joined = append(joined, c.Nexus)
		}
	}
	return joined, unseen
}

// checkApart fails if c is another pair of an adapter's ports to a leader's service, and may have the same disks.
// Nobody has named that pair, so nobody wants a second device from it.
func checkApart(c *candidate, leaders []*candidate, vouched bool) error {
	for _, leader := range leaders {
		if !c.UsesVerbs() || serviceOf(c.Paths[0]) != serviceOf(leader.Paths[0]) || twoInitiators(c.Nexus, leader.Nexus) {
			continue
		}
		_, err := join.Match(leader.service, c.service, vouched)
		unnamed := slices.ContainsFunc(c.service.Disks, func(d session.Info) bool { return d.WWID == "" })
		if errors.Is(err, join.ErrUnrelated) && !unnamed {
			continue
		}
		message := fmt.Sprintf("%v is left out, as it cannot be joined with %v: %v", c.Nexus, leader.Nexus, err)
		return errcode.Rebuild(errcode.Failed, false, message,
			"Give each LUN a WWID, and one number on all ports. Or choose LUNs with --lun, or one port with --via.")
	}
	return nil
}

// twoInitiators reports whether two nexuses go the same way to one service. Whoever names that wants two sessions.
func twoInitiators(a, b *backend.Nexus) bool {
	return slices.ContainsFunc(a.Paths, func(p backend.Path) bool {
		return slices.ContainsFunc(b.Paths, func(q backend.Path) bool {
			return p.Address == q.Address && p.Local == q.Local && p.IOCGUID == q.IOCGUID && p.IDExt == q.IDExt
		})
	})
}

// candidates returns one for each nexus, but only one for all that belong to one session.
// own, unless it is nil, is a session that Attached need not know.
func (b *Backend) candidates(nexuses []*backend.Nexus, own *Session) (candidates []*candidate) {
	for _, n := range nexuses {
		c := &candidate{Nexus: n, service: join.Service{Controller: n.Paths[0].IOCGUID}}
		if own != nil && own.Nexus().HasKey(n.Key()) {
			c.attached = own
		} else if b.Attached != nil {
			c.attached = b.Attached(n.Key())
		}
		if c.attached == nil {
			candidates = append(candidates, c)
			continue
		}
		plan := c.attached.Nexus()
		c.service.Controller, c.LUNs = plan.Paths[0].IOCGUID, numbersFrom(plan, n)
		i := slices.IndexFunc(candidates, func(other *candidate) bool { return other.attached == c.attached })
		if i >= 0 {
			candidates[i].Merge(n)
		} else {
			candidates = append(candidates, c)
		}
	}
	return candidates
}

// numbersFrom returns the LUNs that are wanted of one service, as a session that has joined it numbers them.
func numbersFrom(session, service *backend.Nexus) (luns []uint64) {
	for _, number := range service.LUNs {
		lun, _ := session.NumberFrom(service.Key(), number) // a number that is taken finds no disk there
		luns = append(luns, lun)
	}
	return luns
}

// take merges another service into c if that has the same disks, and reports whether it has.
func (c *candidate) take(other *candidate, vouched bool) bool {
	pairs, err := join.Match(c.service, other.service, vouched)
	if err != nil {
		return false
	}
	added := other.Clone()
	added.JoinedNames = map[string]string{other.Key(): other.Name}
	for _, pair := range pairs {
		if pair.First != pair.Second {
			added.Aliases = append(added.Aliases, backend.Alias{Key: other.Key(), LUN: pair.First, As: pair.Second})
		}
	}
	added.LUNs = numbersFrom(added, other.Nexus)
	c.Merge(added)
	for _, info := range other.service.Disks {
		if !slices.ContainsFunc(pairs, func(pair join.Pair) bool { return pair.Second == info.Number }) {
			c.service.Disks = append(c.service.Disks, info)
		}
	}
	return true
}

// describe finds a candidate's disks. It fails only if no login works. The login that follows reports all else.
func (b *Backend) describe(ctx context.Context, c *candidate) error {
	if c.attached != nil {
		c.service.Disks = c.attached.survey(ctx, resolve.MergeLUNs(c.attached.Nexus().LUNs, c.LUNs))
		return nil
	}
	views, err := login.Each(ctx, b.cfg.Retry, []*backend.Nexus{c.Nexus}, b.survey)
	if err == nil {
		c.service.Disks = views[0]
	}
	return err
}

// survey describes the disks of a session. While that has no path, they are as they were.
func (s *Session) survey(ctx context.Context, luns []uint64) []session.Info {
	ctx, cancel := errcode.WithTimeout(ctx, surveyTime)
	defer cancel()
	found, _ := s.scan(ctx, luns) // the open disks stand in
	infos := identified(found)
	for _, d := range s.listDisks() {
		info := d.Info()
		if !slices.ContainsFunc(infos, func(other session.Info) bool { return other.Number == info.Number }) {
			infos = append(infos, info)
		}
	}
	return infos
}

func identified(found []disk.Found) (infos []session.Info) {
	for _, f := range found {
		if f.Err == nil || f.Info.WWID != "" {
			infos = append(infos, session.Info(f.Info))
		}
	}
	return infos
}

// survey describes the disks of a nexus, through the first path that takes a login. It disturbs no session.
func (b *Backend) survey(ctx context.Context, n *backend.Nexus) ([]session.Info, error) {
	var failures []error
	for _, p := range n.Paths {
		if _, drained := drainOf(b.Drains.List(), p); drained {
			continue
		}
		if err := b.checkPath(p); err != nil { // once it is joined, it logs in plainly
			return nil, err
		}
		conn, _, err := b.DialBeside(ctx, p)
		if LacksMultichannel(err) {
			return b.surveyAlone(ctx, n)
		}
		if err != nil {
			failures = append(failures, err)
			continue
		}
		look := nexus.New(conn, nexus.Config{QueueDepth: p.QueueDepth})
		limited, cancel := errcode.WithTimeout(ctx, surveyTime)
		found, err := disk.Scan(limited, look, disk.Config{}, n.LUNs...)
		cancel()
		err = cmp.Or(err, look.Err())
		_ = look.Close() // it has changed nothing
		// Each pair of ports is a candidate on an adapter, so one that seemed empty would give its disks a second device.
		// Elsewhere, the login that follows reports the failure.
		if err != nil && p.Adapter != "" {
			failures = append(failures, errcode.SuspectMTU(fmt.Errorf("scan for disks: %w", err), true))
			continue
		}
		return identified(found), nil
	}
	return nil, cmp.Or(errors.Join(failures...), errDrained)
}

// surveyAlone is survey for a target that takes only plain logins. Those need the claim on their port IDs.
func (b *Backend) surveyAlone(ctx context.Context, n *backend.Nexus) ([]session.Info, error) {
	s, err := b.connect(ctx, n, RecoveryOptions{Log: b.log})
	if err != nil {
		return nil, err
	}
	defer s.Close()
	return s.survey(ctx, n.LUNs), nil
}

// WarnOfTwins warns of each two of one login's sessions that have a WWID in common, and says what to do.
func (b *Backend) WarnOfTwins(sessions []*Session) {
	services := make([]join.Service, len(sessions))
	first := make(map[string]int) // by WWID
	for i, s := range sessions {
		services[i].Controller = s.Nexus().Paths[0].IOCGUID
		var twins []int
		for _, d := range s.listDisks() {
			info := d.Info()
			services[i].Disks = append(services[i].Disks, info)
			twin, seen := first[info.WWID]
			if !seen {
				first[info.WWID] = i
			} else if twin != i && info.WWID != "" && !slices.Contains(twins, twin) {
				twins = append(twins, twin)
			}
		}
		for _, twin := range twins {
			if twoInitiators(sessions[twin].Nexus(), s.Nexus()) {
				continue
			}
			_, err := join.Match(services[twin], services[i], b.Join)
			b.log.Warn().Stringer("service", sessions[twin].Nexus()).Stringer("other", s.Nexus()).Msg(explainTwins(err))
		}
	}
}

// explainTwins takes the result of [join.Match] for two sessions.
func explainTwins(err error) string {
	const apart = "two services have disks with one WWID, and stay apart"
	switch {
	case err == nil:
		return apart + " because each has a session already; to join them, log one out and log in to both again"
	case errors.Is(err, join.ErrUnvouched):
		return apart + ": " + err.Error() + "; if it is one disk, use only one of its devices, " +
			"or log out and log in again with --join"
	}
	return apart + ": " + err.Error() + "; if a disk is behind both, use only one of its devices"
}
