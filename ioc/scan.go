package ioc

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/sa"
)

// Our choices.
const (
	// parallelLookups keeps the SA's queue full, but so short that nothing expires in it.
	parallelLookups = 64
	// silentSA is how many unanswered lookups in a row end a scan. One must not.
	silentSA = 8
	// slotTime is how long a port's queries count against parallelLookups, which paces the answers.
	slotTime = 10 * time.Millisecond
	// OpenSM answers one query for a path in the time that it adds about ten to a table.
	pathsPerQuery = 8
)

// scanner scans from one local port.
type scanner struct {
	Port
	sa         *sa.Client
	method     Method
	partitions []mad.PKey
}

// remote is a port to look at, known by its LID or its GID.
type remote struct {
	lid   mad.LID
	gid   mad.GID
	hasDM bool       // as opposed to unknown
	paths []mad.Addr // if they are known
}

// finding is all that is behind one remote port.
type finding struct {
	order    int
	targets  []Target
	failures []*ScanError
}

func (a *Agent) scanner(p Port) *scanner {
	s := &scanner{Port: p, method: a.cfg.Method}
	if p.Err == nil {
		s.sa = sa.New(p.MADs, p.SM, a.cfg.SA)
	}
	for _, key := range p.PKeys {
		if key.Partition() != 0 && !slices.Contains(s.partitions, key) {
			s.partitions = append(s.partitions, key)
		}
	}
	return s
}

// scan visits the whole subnet.
func (s *scanner) scan(ctx context.Context, found func(finding)) error {
	if s.Err != nil {
		return s.Err
	}
	remotes, err := s.candidates(ctx)
	if err != nil {
		return fmt.Errorf("ask the subnet manager: %w", err)
	}
	s.prefetchPaths(ctx, remotes)
	return s.visit(ctx, remotes, found)
}

// prefetchPaths asks for all paths at once, if so many ports are targets that this spares the SA.
// What it does not learn is asked for port by port.
func (s *scanner) prefetchPaths(ctx context.Context, remotes []remote) {
	size := s.LID // of the subnet, as far as the LIDs tell
	for _, r := range remotes {
		size = max(size, r.lid)
	}
	if len(remotes) < parallelLookups || len(remotes)*pathsPerQuery < int(size) || !remotes[0].hasDM {
		return
	}
	byLID := make(map[mad.LID][]mad.Addr)
	for _, key := range s.partitions {
		paths, err := s.sa.Paths(ctx, sa.PathRecord{SGID: s.GID, PKey: key})
		if err != nil {
			return
		}
		for _, p := range paths {
			if !slices.Contains(byLID[p.DLID], p.Addr()) {
				byLID[p.DLID] = append(byLID[p.DLID], p.Addr())
			}
		}
	}
	for i := range remotes {
		remotes[i].paths = byLID[remotes[i].lid]
	}
}

func (s *scanner) candidates(ctx context.Context) (remotes []remote, err error) {
	mask := s.method == MethodMask
	if s.method == MethodAuto {
		info, err := s.sa.ClassPortInfo(ctx)
		if err != nil && !refused(err) {
			return nil, err
		}
		mask = info.MatchesCapabilities
	}
	seen := make(map[mad.LID]bool)
	add := func(r remote) {
		if r.lid != 0 && !seen[r.lid] {
			seen[r.lid] = true
			remotes = append(remotes, r)
		}
	}
	if mask {
		ports, err := s.sa.Ports(ctx, sa.IsDM)
		for _, p := range ports {
			add(remote{lid: p.LID, hasDM: true})
		}
		if s.method == MethodMask || !refused(err) {
			return remotes, err
		}
	}
	nodes, err := s.sa.Nodes(ctx)
	for _, n := range nodes {
		add(remote{lid: n.LID})
	}
	return remotes, err
}

func refused(err error) bool {
	_, ok := errors.AsType[*mad.StatusError](err)
	return ok
}

// visit calls found for each of remotes, one call at a time, as soon as it has answered.
// After an error, some have been left out.
func (s *scanner) visit(ctx context.Context, remotes []remote, found func(finding)) error {
	var mu sync.Mutex
	var queries sync.WaitGroup
	defer queries.Wait()
	var unanswered atomic.Int64
	lookups, lookupCtx := errgroup.WithContext(ctx)
	lookups.SetLimit(parallelLookups)
	for i, r := range remotes {
		lookups.Go(func() error {
			paths, err := s.paths(lookupCtx, r)
			switch {
			case err == nil:
				unanswered.Store(0)
			case lookupCtx.Err() != nil || s.MADs.Err() != nil:
				return err
			case errors.Is(err, mad.ErrTimeout) && unanswered.Add(1) >= silentSA:
				return fmt.Errorf("the subnet manager has stopped answering: %w", err)
			}
			answered := make(chan struct{})
			queries.Go(func() {
				defer close(answered)
				f := s.describe(ctx, paths)
				f.order = i
				if err != nil {
					cause := fmt.Errorf("ask the subnet manager: %w", err)
					f.failures = append(f.failures, &ScanError{s.Name, mad.Addr{LID: r.lid, GID: r.gid}, cause})
				}
				mu.Lock()
				defer mu.Unlock()
				found(f)
			})
			select {
			case <-answered:
			case <-time.After(slotTime): // a silent port holds up no other
			}
			return nil
		})
	}
	return lookups.Wait()
}

// paths returns r's address in each partition that we share, if it has device management.
func (s *scanner) paths(ctx context.Context, r remote) (paths []mad.Addr, err error) {
	if r.paths != nil {
		return r.paths, context.Cause(ctx)
	}
	if r.lid != 0 && !r.hasDM {
		r.hasDM, err = s.hasDM(ctx, r.lid)
		if !r.hasDM {
			return nil, err
		}
	}
	for _, key := range s.partitions { // asked for any, OpenSM names only the first
		want := sa.PathRecord{SLID: s.LID, DLID: r.lid, PKey: key}
		if r.lid == 0 {
			want = sa.PathRecord{SGID: s.GID, DGID: r.gid, PKey: key}
		}
		path, failure := s.sa.Path(ctx, want)
		switch {
		case failure == nil && !slices.Contains(paths, path.Addr()):
			paths = append(paths, path.Addr())
		case failure == nil || errors.Is(failure, sa.ErrNoRecords):
		case refused(failure):
			err = failure
		default:
			return paths, failure
		}
	}
	if !r.hasDM && len(paths) > 0 {
		if ok, err := s.hasDM(ctx, paths[0].LID); !ok {
			return nil, err
		}
	}
	return paths, err
}

func (s *scanner) hasDM(ctx context.Context, lid mad.LID) (bool, error) {
	port, err := s.sa.Port(ctx, lid)
	if errors.Is(err, sa.ErrNoRecords) { // it has just left
		return false, nil
	}
	return err == nil && port.Capabilities&sa.IsDM != 0, err
}

// describe asks one port in each of its partitions, which may show different services.
func (s *scanner) describe(ctx context.Context, paths []mad.Addr) (f finding) {
	type answer struct {
		controllers []Controller
		err         error
	}
	answers := fanout.Map(max(1, len(paths)), paths, func(addr mad.Addr) answer {
		s.greetTopspin(ctx, addr)
		controllers, err := Query(ctx, s.MADs, addr)
		return answer{controllers, err}
	})
	for i, a := range answers {
		for _, c := range a.controllers {
			for _, service := range c.Services {
				if service.SRP {
					f.targets = append(f.targets, Target{s.Name, paths[i], c, service})
				}
			}
		}
		if a.err != nil {
			f.failures = append(f.failures, &ScanError{s.Name, paths[i], a.err})
		}
	}
	return f
}

// greetTopspin gives a Topspin gateway our address as its trap destination, which it expects before any query.
func (s *scanner) greetTopspin(ctx context.Context, addr mad.Addr) {
	if addr.GID.GUID().OUI() != ib.OUITopspin {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second/2) // a silent gateway must not cost two timeouts
	defer cancel()
	info := ib.ClassPortInfo{TrapLID: s.LID, TrapGID: s.GID}
	_, _ = s.MADs.Do(ctx, addr, mad.Message{ // one that refuses may answer all the same
		Class: ib.ClassDM, Version: ib.VersionDM, Method: ib.MethodSet, Attribute: ib.AttrClassPortInfo,
		Data: info.Append(make([]byte, ib.ClassHeaderLen(ib.ClassDM))),
	})
}
