package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/linux/devmapper"
	"github.com/srpinit/srpinit/internal/linux/lvm"
	"github.com/srpinit/srpinit/internal/linux/tool"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

// Why a logical volume is not activated.
var (
	ErrTwins     = errors.New("cannot tell which volume group is meant")
	ErrPartial   = errors.New("has a physical volume that is on no SRP disk")
	ErrNoVolume  = errors.New("has no logical volume")
	ErrIgnored   = errors.New("lvm finds no volume group on the physical volume")
	errNotActive = errors.New("lvm has left it inactive, as it does if the volume has the flag to skip activation")
)

// groupReport is what lvm has said of some physical volumes.
type groupReport struct {
	members string
	at      time.Time
	groups  []lvm.Group
	err     error
	// searched has the IDs of the groups that have been activated in search of a file system, with any failure.
	searched map[string]error
}

// reportTime is our choice: how long a report serves while the physical volumes are the same.
const reportTime = 15 * time.Second

// group is a volume group, with those of its physical volumes that are on the disks.
type group struct {
	lvm.Group
	members []Volume
}

func physicalVolumes(layers findings) []Volume {
	return slices.DeleteFunc(slices.Clone(layers.found), Volume.isContainer)
}

// groupsOn asks lvm. It shows it only one of the physical volumes that have the same UUID.
func (s *Search) groupsOn(ctx context.Context, members []Volume) (groups []group, err error) {
	if len(members) == 0 {
		s.report = groupReport{}
		return nil, nil
	}
	var scope lvm.Scope
	var key string
	for _, v := range members {
		key += v.Path + v.content.uuid
		if twinsOf(v, members)[0].Device == v.Device {
			scope = append(scope, v.Device)
		}
	}
	if key != s.report.members {
		s.report = groupReport{members: key, searched: make(map[string]error)}
	}
	if time.Since(s.report.at) > reportTime {
		s.report.groups, s.report.err = scope.Groups(ctx)
		s.report.at = time.Now()
	}
	for _, g := range s.report.groups {
		own := slices.DeleteFunc(slices.Clone(members), func(v Volume) bool {
			return !slices.Contains(g.Members, v.content.uuid)
		})
		if len(own) > 0 {
			groups = append(groups, group{g, own})
		}
	}
	return groups, s.report.err
}

// twinsOf returns those of members that have v's UUID, v included.
func twinsOf(v Volume, members []Volume) []Volume {
	return slices.DeleteFunc(slices.Clone(members), func(w Volume) bool { return w.content.uuid != v.content.uuid })
}

// checkTwins fails if one of some physical volumes has a clone among all.
func checkTwins(some, all []Volume) error {
	for _, v := range some {
		if twins := twinsOf(v, all); len(twins) > 1 {
			return fmt.Errorf("%w: the physical volumes %s have the same UUID", ErrTwins, describe(twins))
		}
	}
	return nil
}

// named returns the one group with a name, or nil.
func named(name string, groups []group) (*group, error) {
	groups = slices.DeleteFunc(slices.Clone(groups), func(g group) bool { return g.Name != name })
	switch len(groups) {
	case 0:
		return nil, nil
	case 1:
		return &groups[0], nil
	}
	return nil, fmt.Errorf("%w: those on %s and on %s both have the name %s", ErrTwins,
		describe(groups[0].members), describe(groups[1].members), name)
}

// checkGroups fails if v, which is active, may be in the wrong group. udev activates whichever comes first.
func (s *Search) checkGroups(ctx context.Context, source config.Source, v Volume, layers findings) error {
	members := physicalVolumes(layers)
	own := slices.DeleteFunc(slices.Clone(members), func(member Volume) bool { return !member.Underlies(v.Device) })
	if !slices.ContainsFunc(devmapper.Beneath(v.Device), devmapper.Layer.IsLogical) {
		return nil
	}
	if err := checkTwins(own, members); err != nil {
		return err
	}
	if name := nameIn(source).group; name != "" {
		groups, _ := s.groupsOn(ctx, members) // a volume that is active needs no lvm
		if _, err := named(name, groups); err != nil {
			return err
		}
	}
	return layers.doubt(source, v.Name())
}

// searchGroups looks for a source that no active volume has. It fails with the next step, or if that must not be taken.
// Otherwise its notes say where it could not look.
func (s *Search) searchGroups(ctx context.Context, source config.Source, layers findings) (notes []error, err error) {
	name, members := nameIn(source), physicalVolumes(layers)
	if source.Kind == "DEVICE" && name.group == "" {
		return nil, nil
	}
	groups, err := s.groupsOn(ctx, members)
	if err != nil {
		_, missing := errors.AsType[tool.MissingError](err)
		err = fmt.Errorf("read the physical volume %s: %w", members[0].Name(), err)
		if missing && name.surelyLogical {
			return nil, err
		}
		return []error{err}, nil
	}
	for _, v := range members {
		if !slices.ContainsFunc(groups, func(g group) bool { return slices.Contains(g.Members, v.content.uuid) }) {
			notes = append(notes, fmt.Errorf("%w %s", ErrIgnored, v.Name()))
		}
	}
	if source.Kind != "DEVICE" {
		more, err := s.searchAll(groups, layers)
		return append(more, notes...), err
	}
	g, err := named(name.group, groups)
	if g == nil {
		return notes, err
	}
	if err := cmp.Or(checkTwins(g.members, members), layers.doubt(source, describe(g.members))); err != nil {
		return nil, err
	}
	switch {
	case !g.Complete:
		return []error{g.partial()}, nil
	case !slices.Contains(g.Volumes, name.volume):
		return nil, fmt.Errorf("the volume group %s %w %s", g.Name, ErrNoVolume, name.volume)
	}
	return nil, g.closedVolume(name.volume)
}

func (g group) partial() error { return fmt.Errorf("the volume group %s %w", g.Name, ErrPartial) }

// searchAll fails with the step that activates the next group, as a UUID or a label may be in any.
func (s *Search) searchAll(groups []group, layers findings) (notes []error, err error) {
	if len(layers.doubts) > 0 { // a clone may be there
		return nil, nil
	}
	for _, g := range groups {
		failure, searched := s.report.searched[g.ID]
		if !g.Complete {
			failure = g.partial()
		}
		if g.isForeign() {
			failure = fmt.Errorf("the volume group %s is not searched, as the config file does not name its target", g.Name)
		}
		failure = cmp.Or(checkTwins(g.members, physicalVolumes(layers)), failure)
		switch {
		case failure != nil: // as text, since it does not decide what becomes of the mount
			notes = append(notes, errors.New(failure.Error()))
		case !searched && slices.ContainsFunc(g.Volumes, g.lacks):
			return nil, g.closed(func(err error) { s.report.searched[g.ID] = err })
		}
	}
	return notes, nil
}

// isForeign reports whether a part of g is on a disk to which the config file has no path.
func (g group) isForeign() bool {
	return slices.ContainsFunc(basesOf(g.members), func(base Volume) bool {
		return !slices.ContainsFunc(base.Paths, func(d Disk) bool { return !d.Foreign })
	})
}

// lacks reports whether a volume is not active on g's members.
func (g group) lacks(volume string) bool {
	return !slices.ContainsFunc(g.members, func(member Volume) bool {
		return slices.ContainsFunc(devmapper.Above(member.Device), func(l devmapper.Layer) bool {
			return l.Name == devmapper.JoinName(g.Name, volume) && l.Started() && !l.Lacks(devmapper.Gone)
		})
	})
}

func (g group) scope() (scope lvm.Scope) {
	for _, v := range g.members {
		scope = append(scope, v.Device)
	}
	return scope
}

func (g group) readOnly() bool {
	return slices.ContainsFunc(g.members, func(v Volume) bool { return v.Disk.ReadOnly })
}

// rivals fails if another disk or path has active volumes with g's UUID, or with the name of one of these volumes.
// lvm would take those for its own. leftovers is those that have lost their disk.
func (g group) rivals(volumes ...string) (leftovers []devmapper.Layer, err error) {
	for _, l := range devmapper.All(g.members[0].Root) {
		sameName := slices.ContainsFunc(volumes, func(volume string) bool {
			return l.Name == devmapper.JoinName(g.Name, volume)
		})
		own := len(l.Lower()) == 0 || // which lvm completes, if it was killed
			slices.ContainsFunc(g.members, func(v Volume) bool { return v.Underlies(l.Device) })
		switch {
		case !sameName && l.GroupID() != g.ID:
		case l.Lacks(devmapper.Gone):
			leftovers = append(leftovers, l)
		case !own || l.GroupID() != g.ID:
			return nil, nameTaken(l)
		}
	}
	return leftovers, nil
}

// Our choices. udev may be activating the same volumes, and one of the two then fails.
const (
	activationTries = 3
	activationPause = 500 * time.Millisecond
)

// activate clears the way for some volumes, and calls lvm.
func (g group) activate(ctx context.Context, volumes []string, call func() error) error {
	leftovers, err := g.rivals(volumes...)
	if err == nil {
		err = Discard(ctx, leftovers)
	}
	if err != nil {
		return err
	}
	for try := 1; ; try++ {
		err := call()
		if _, refused := errors.AsType[*tool.ExitError](err); !refused || try == activationTries {
			return err
		}
		ctxtime.Sleep(ctx, activationPause)
	}
}

// closedVolume returns the step that activates one volume.
func (g group) closedVolume(volume string) *ClosedError {
	return &ClosedError{
		What: "activate " + g.Name + "/" + volume, Bases: basesOf(g.members),
		Try: func(context.Context) error {
			_, err := g.rivals(volume)
			return err
		},
		Open: func(ctx context.Context) error {
			err := g.activate(ctx, []string{volume}, func() error {
				return g.scope().Activate(ctx, g.Group, volume, g.readOnly())
			})
			if err == nil && g.lacks(volume) {
				return errNotActive
			}
			return err
		},
	}
}

// closed returns the step that activates g as udev would. It calls done with its result.
func (g group) closed(done func(error)) *ClosedError {
	return &ClosedError{
		What: "activate the volume group " + g.Name, Bases: basesOf(g.members), PassOver: done,
		Try: func(context.Context) error { return nil },
		Open: func(ctx context.Context) error {
			done(nil)
			return g.activate(ctx, g.Volumes, func() error { return g.scope().Autoactivate(ctx, g.Group, g.readOnly()) })
		},
	}
}
