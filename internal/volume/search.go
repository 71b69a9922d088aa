package volume

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/linux/cryptsetup"
	"github.com/srpinit/srpinit/internal/linux/devmapper"
)

// Why a source that has been found cannot be mounted.
var (
	ErrLocked         = errors.New("is a LUKS container that is not open")
	ErrNotContainer   = errors.New("is not a LUKS container")
	ErrPhysicalVolume = errors.New("is a physical volume of LVM, and not a file system")
	ErrOutside        = errors.New("is in none of the mount's containers")
	ErrNameTaken      = errors.New("already exists")
)

// ClosedError says that a search cannot go on until a container is opened, or logical volumes are activated.
type ClosedError struct {
	// What is such as "activate vg/data".
	What string
	// Bases is the LUNs and partitions that it would use.
	Bases []Volume
	// Try foresees a failure of Open as far as it can, and changes nothing.
	Try, Open func(context.Context) error
	// PassOver is set if the source may well be elsewhere. It has the search go on without this, for a reason.
	PassOver func(error)
}

func (e *ClosedError) Error() string { return "it has yet to " + e.What }

// Key tells the step from the others of a search.
func (e *ClosedError) Key() string { return e.What + " on " + e.Bases[0].Path }

// basesOf returns those of all the volumes.
func basesOf(volumes []Volume) (bases []Volume) {
	for _, v := range volumes {
		bases = append(bases, v.Bases()...)
	}
	return bases
}

// Search looks for the file system of one mount, through containers and volume groups. It remembers what lvm has
// said, as it may be repeated many times while a disk is awaited. Its zero value is ready.
type Search struct {
	// Root has the machine's programs.
	Root string
	// Containers is those of the mount that the last search has found open.
	Containers []devmapper.Layer

	report groupReport
}

// Find is [Find] for m, but fails with a [*ClosedError] where a layer has to be opened first.
// It changes nothing itself.
func (s *Search) Find(ctx context.Context, m config.Mount, disks []Disk) (Volume, error) {
	s.Containers = nil
	for _, c := range m.Containers() {
		if err := s.findOpen(ctx, c, disks); err != nil {
			return Volume{}, err
		}
	}
	source := sourceOf(m)
	v, err := s.locate(ctx, source, disks, func() (Volume, error) { return Find(source, disks) })
	isBeneath := func(l devmapper.Layer) bool { return l.Device.Underlies(v.Device) }
	if err == nil && m.LUKS != nil && !slices.ContainsFunc(s.Containers, isBeneath) { // it may not be encrypted
		return Volume{}, fmt.Errorf("%s %w", v.Name(), ErrOutside)
	}
	return v, err
}

// CheckContent fails if v is a container or a physical volume. Without read, it goes by what the search has read.
func (v Volume) CheckContent(read bool) error {
	if read {
		v.content, _ = v.probe() // the mount reports a failure
	}
	switch v.content.layer {
	case container:
		return fmt.Errorf("%s %w", v.Name(), ErrLocked)
	case physicalVolume:
		return fmt.Errorf("%s %w", v.Name(), ErrPhysicalVolume)
	}
	return nil
}

// FindMount is [Find] for m's source.
func FindMount(m config.Mount, disks []Disk) (Volume, error) { return Find(sourceOf(m), disks) }

// sourceOf replaces the name of one of m's containers with its source. Another disk may be open under that name,
// and this one under another.
func sourceOf(m config.Mount) config.Source {
	for _, c := range m.Containers() {
		if c.Name != "" && c.Name == nameIn(m.Source).mapper {
			return c.Source
		}
	}
	return m.Source
}

// findOpen fails unless c is open.
func (s *Search) findOpen(ctx context.Context, c config.Container, disks []Disk) error {
	v, err := s.locate(ctx, c.Source, disks, func() (Volume, error) {
		f := collect(c.Source, disks)
		if slices.ContainsFunc(f.found, Volume.isContainer) { // the file system inside may have its label
			f.found = slices.DeleteFunc(f.found, func(v Volume) bool { return !v.isContainer() })
		}
		return f.only(c.Source, disks)
	})
	if inside, open := v.inside(); open && err == nil {
		l, _ := devmapper.At(inside.Device)
		s.Containers = append(s.Containers, l)
		return nil
	}
	if failure := cryptsetup.Ready(s.Root, c.KeyFile); failure != nil { // no disk is worth waiting for
		return fmt.Errorf("open %v: %w", c.Source, failure)
	}
	if err != nil {
		return err
	}
	err = v.checkReadable()
	if err == nil {
		v.content, err = v.probe()
	}
	switch {
	case err != nil:
		return fmt.Errorf("%w %v yet; %s cannot be read: %w", ErrMissing, c.Source, v.Name(), err)
	case !v.isContainer():
		return fmt.Errorf("%s %w", v.Name(), ErrNotContainer)
	}
	return closedContainer(c, v)
}

func (v Volume) isContainer() bool { return v.content.layer == container }

// locate returns what find does, unless source may be in a volume group that is not active, or is in a doubtful one.
func (s *Search) locate(
	ctx context.Context, source config.Source, disks []Disk, find func() (Volume, error),
) (Volume, error) {
	v, err := find()
	missing := errors.Is(err, ErrMissing)
	byPath := source.Kind == "DEVICE" && nameIn(source).mapper == ""
	if !missing && (err != nil || v.bases == nil) || missing && (byPath || !mayBeInLayer(source)) {
		return v, err
	}
	layers := collect(config.Source{Kind: anyLayer}, disks)
	if !missing {
		return v, s.checkGroups(ctx, source, v, layers)
	}
	notes, failure := s.searchGroups(ctx, source, layers)
	if failure != nil {
		return Volume{}, failure
	}
	for _, l := range layers.found {
		if _, open := l.inside(); l.isContainer() && !open {
			notes = append(notes, fmt.Errorf("%s %w", l.Name(), ErrLocked))
		}
	}
	const most = 4
	for _, note := range notes[:min(len(notes), most)] {
		err = fmt.Errorf("%w; %w", err, note)
	}
	return Volume{}, err
}
