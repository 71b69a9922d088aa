package up

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/wire"
)

// targetRecord is what a file has asked of a target, and the paths that it has got. A diagnosis needs no more.
type targetRecord struct {
	Name      string   `json:"name"`
	Addresses []string `json:"addresses,omitempty"`
	Optional  bool     `json:"optional,omitempty"`
	MinPaths  int      `json:"min_paths,omitempty"`
	LUNs      []uint64 `json:"luns,omitempty"`
	ReadOnly  bool     `json:"read_only,omitempty"`
	// Unseen is those of LUNs that no session has shown since the file named them.
	Unseen []uint64 `json:"unseen,omitempty"`
	// Paths has each session that the target has had, by its key. One that has gone stays until it is forgotten.
	Paths map[string]pathRecord `json:"paths,omitempty"`
	// Unreached has the addresses that led to no session at the last attempt, each with the reason.
	Unreached map[string]string `json:"unreached,omitempty"`
	// Denied says that the rules left nothing of the target.
	Denied bool `json:"denied,omitempty"`
}

// pathRecord is what must be known of a session after it has gone.
type pathRecord struct {
	// Addresses is those of the file that led to it, which are none after a scan.
	Addresses []string `json:"addresses,omitempty"`
	Service   service  `json:"service"`
	// Ends has one item for a kernel session, and one for each path of a userspace session.
	Ends   []ends `json:"ends"`
	Kernel bool   `json:"kernel,omitempty"`
	// Ports is for a userspace session. It also has the addresses that have been removed from the file since.
	Ports portsByAddress `json:"ports,omitempty"`
	// LUNs is those that the file has asked of the session, and has not retired since. None means all.
	LUNs []uint64 `json:"luns,omitempty"`
	// Lost is when it was found to have gone, and Reason why the last attempt did not bring it back.
	Lost   time.Time `json:"lost,omitzero"`
	Reason string    `json:"reason,omitempty"`
}

// ends is the two ports of a path, as status prints them.
type ends struct {
	Local  string `json:"local_port"`
	Target string `json:"target_port"`
}

func endsOf(a backend.Attachment) []ends {
	if len(a.Paths) == 0 {
		return []ends{{a.Port, a.Address}}
	}
	var all []ends
	for _, p := range a.Paths {
		all = append(all, ends{p.LocalPort(), p.Address})
	}
	return all
}

// leads has, for the key of a session, the addresses of a target that lead to it.
type leads map[string][]string

// leadsOf says which of e's addresses lead to each of its sessions. It may look host names up.
func leadsOf(ctx context.Context, host *attach.Host, e config.Entry, sessions []backend.Attachment) leads {
	found := make(leads)
	for _, address := range e.Addresses {
		reached := sessions
		if len(e.Addresses) > 1 {
			reached = reachedBy(ctx, host, e, address, sessions)
		}
		for _, a := range reached {
			found[a.Key()] = append(found[a.Key()], address)
		}
	}
	return found
}

// reachedBy returns those of sessions that one of e's addresses leads to.
func reachedBy(
	ctx context.Context, host *attach.Host, e config.Entry, address string, sessions []backend.Attachment,
) []backend.Attachment {
	if len(sessions) == 0 {
		return nil
	}
	e.Addresses = []string{address}
	found, _ := host.FindEntry(ctx, sessions, e) // it fails if there is none
	return found
}

func (l leads) reaches(address string) bool {
	for _, addresses := range l {
		if slices.Contains(addresses, address) {
			return true
		}
	}
	return false
}

// pathsOf returns the remembered paths that e still leads to, whatever its name was then.
// Those of the fabric are the ones that the rules still allow.
func (r *record) pathsOf(e config.Entry, rules config.Rules) map[string]pathRecord {
	paths := make(map[string]pathRecord)
	for _, t := range r.Targets {
		for key, p := range t.Paths {
			if p.belongsTo(e, rules) {
				paths[key] = p
			}
		}
	}
	return paths
}

func (p pathRecord) belongsTo(e config.Entry, rules config.Rules) bool {
	named := e.Name != fabricName
	_, allowed := rules.Admit(p.Service.target(), named)
	if !named {
		return allowed && len(p.Addresses) == 0
	}
	return allowed && (e.IDExt == nil || *e.IDExt == p.Service.IDExt) && overlap(p.Addresses, e.Addresses)
}

func overlap[T comparable](a, b []T) bool {
	return slices.ContainsFunc(a, func(item T) bool { return slices.Contains(b, item) })
}

// replacedBy reports whether a stands in for p under another key, as after a change of frontend or initiator ID.
func (p pathRecord) replacedBy(a backend.Attachment) bool {
	return a.HasService(p.Service.IOCGUID, p.Service.IDExt) && (!p.Kernel || a.Frontend != backend.Kernel)
}

// named returns the target with that name, or an empty one.
func (r *record) named(name string) *targetRecord {
	i := slices.IndexFunc(r.Targets, func(t *targetRecord) bool { return t.Name == name })
	if i < 0 {
		return new(targetRecord)
	}
	return r.Targets[i]
}

// rememberTargets records the targets as they are now, and keeps the paths that they have lost.
func (s *survey) rememberTargets(targets []*target) {
	var records []*targetRecord
	for _, t := range targets {
		records = append(records, s.recordOf(t))
	}
	before := s.record.remembered(s.all)
	s.record.Targets = records
	s.disown(before)
}

// remembered returns those of sessions that a target has.
func (r *record) remembered(sessions []backend.Attachment) []backend.Attachment {
	return slices.DeleteFunc(slices.Clone(sessions), func(a backend.Attachment) bool { return !r.remembers(a) })
}

func (r *record) remembers(a backend.Attachment) bool {
	key := a.Key()
	return slices.ContainsFunc(r.Targets, func(t *targetRecord) bool {
		_, has := t.Paths[key]
		return has
	})
}

// disown ends the care for the LUNs of other programs' sessions, once no file has them.
func (s *survey) disown(had []backend.Attachment) {
	for _, a := range had {
		has := func(r *record) bool { return r.remembers(a) }
		if !s.dry && !a.Ours && !has(s.record) && !slices.ContainsFunc(s.otherRecords(), has) {
			s.host.Kernel.Disown(a)
		}
	}
}

func (s *survey) recordOf(t *target) *targetRecord {
	e := t.entry
	made := &targetRecord{
		Name: e.Name, Addresses: e.Addresses, Optional: t.Optional, MinPaths: e.MinPaths, LUNs: lunsOf(e),
		ReadOnly: e.ReadOnly, Paths: s.record.pathsOf(e, s.Desired.Rules),
	}
	made.Unseen = s.record.unseen(made.LUNs, made.Paths, t.Sessions)
	if !t.tried {
		before := s.record.named(e.Name)
		if slices.Equal(before.Addresses, e.Addresses) {
			made.Unreached, made.Denied = before.Unreached, before.Denied
		}
		return made
	}
	made.Denied = t.allDenied()
	made.Unreached = t.unreached()
	for key, p := range made.Paths {
		if hasKey(s.all, key) {
			p.Lost, p.Reason = time.Time{}, ""
		} else if s.partial == nil {
			p.Lost = cmp.Or(p.Lost, time.Now().Truncate(time.Second))
			p.Reason = cmp.Or(t.reasonFor(p), p.Reason)
		}
		made.Paths[key] = p
	}
	for _, a := range t.Sessions {
		if !s.has(a.Key()) {
			continue
		}
		maps.DeleteFunc(made.Paths, func(key string, p pathRecord) bool { return p.replacedBy(a) && !s.has(key) })
		addresses := t.leads[a.Key()]
		if len(addresses) == 0 { // they could not be told apart
			addresses = e.Addresses
		}
		luns := resolve.MergeLUNs(s.record.askedOf(a.Key(), made.LUNs), made.LUNs)
		made.Paths[a.Key()] = pathRecord{
			Addresses: addresses, Service: serviceOf(a), Ends: endsOf(a), Kernel: a.Frontend == backend.Kernel,
			LUNs: luns, Ports: made.Paths[a.Key()].Ports.with(t.ports[a.Key()], endsOf(a)),
		}
	}
	return made
}

// unseen returns those of luns that neither the sessions nor, by the record, the paths have shown.
func (r *record) unseen(luns []uint64, paths map[string]pathRecord, sessions []backend.Attachment) []uint64 {
	if len(luns) == 0 {
		return nil
	}
	seen := make(map[uint64]bool)
	for _, lun := range lunsIn(sessions) {
		seen[lun] = true
	}
	for _, t := range r.Targets {
		if !overlap(slices.Collect(maps.Keys(t.Paths)), slices.Collect(maps.Keys(paths))) {
			continue
		}
		for _, lun := range t.LUNs {
			seen[lun] = seen[lun] || !slices.Contains(t.Unseen, lun)
		}
	}
	return slices.DeleteFunc(slices.Clone(luns), func(lun uint64) bool { return seen[lun] })
}

// askedOf returns the LUNs that the file has asked of a session, or else otherwise.
func (r *record) askedOf(key string, otherwise []uint64) []uint64 {
	var lists [][]uint64
	for _, t := range r.Targets {
		if p, has := t.Paths[key]; has {
			lists = append(lists, p.LUNs)
		}
	}
	if len(lists) == 0 {
		return otherwise
	}
	return mergeAll(lists)
}

// mergeAll joins one or more lists of LUNs. An empty one means all.
func mergeAll(lists [][]uint64) []uint64 {
	merged := lists[0]
	for _, luns := range lists {
		merged = resolve.MergeLUNs(merged, luns)
	}
	return merged
}

// lunsOf returns the LUNs that e asks for. None means all.
func lunsOf(e config.Entry) []uint64 {
	var lists [][]uint64
	for _, p := range e.Paths {
		lists = append(lists, resolve.Options{LUNs: e.LUNs}.WantedLUNs(p))
	}
	if len(lists) == 0 {
		return e.LUNs
	}
	return mergeAll(lists)
}

// reasonFor returns the failure of t's last attempt that explains why p is missing, or "".
func (t *target) reasonFor(p pathRecord) string {
	switch {
	case t.failed():
		return brief(t.Errs[0])
	case len(p.Ends) == 0:
		return ""
	}
	return reasonAbout(t.Errs, p.Ends[0].Target, p.Ends[0].Local)
}

// unreached returns the addresses that t's last attempt got no session from, but for those that the rules deny.
func (t *target) unreached() map[string]string {
	failures := slices.Concat(t.Errs, slices.DeleteFunc(slices.Clone(t.skipped), isDenial))
	if t.interrupted {
		failures = append(failures, errors.New("the login was interrupted"))
	}
	reasons := make(map[string]string)
	for i, address := range t.entry.Addresses {
		if len(failures) == 0 || t.leads.reaches(address) {
			continue
		}
		p := t.entry.Paths[i]
		reasons[address] = cmp.Or(reasonAbout(failures, cmp.Or(p.Host, p.DGID.String())), brief(failures[0]))
	}
	return reasons
}

// reasonAbout returns the text of the first failure that has all those names in it, or "".
func reasonAbout(failures []error, names ...string) string {
	for _, err := range failures {
		text := brief(err)
		if !slices.ContainsFunc(names, func(name string) bool { return !mentions(text, name) }) {
			return text
		}
	}
	return ""
}

// mentions reports whether text has name, and not just a longer one that begins with it.
func mentions(text, name string) bool {
	for _, rest := range strings.Split(text, name)[1:] {
		if rest == "" || !strings.ContainsRune("0123456789abcdef", rune(rest[0])) {
			return true
		}
	}
	return false
}

// brief returns err as one line of bounded length.
func brief(err error) string { return fmt.Sprintf("%.400s", wire.Line(err.Error())) }

// forgetLost drops the remembered paths that have no session and are not drained, and returns them.
func (s *survey) forgetLost() (forgotten []ends) {
	if s.partial != nil {
		return nil
	}
	for _, t := range s.record.Targets {
		for _, key := range slices.Sorted(maps.Keys(t.Paths)) {
			if !hasKey(s.all, key) && !slices.ContainsFunc(t.Paths[key].Ends, s.isDrained) {
				forgotten = append(forgotten, t.Paths[key].Ends...)
				delete(t.Paths, key)
			}
		}
	}
	return forgotten
}

// forgetTakenDown drops all but the sessions that a down has failed to end.
func (s *survey) forgetTakenDown() {
	defer s.disown(s.record.remembered(s.all))
	s.record.Targets = slices.DeleteFunc(s.record.Targets, func(t *targetRecord) bool {
		t.Unreached, t.MinPaths, t.ReadOnly = nil, 0, false
		maps.DeleteFunc(t.Paths, func(key string, _ pathRecord) bool {
			_, stays := s.record.Sessions[key]
			return !stays
		})
		return len(t.Paths) == 0
	})
}
