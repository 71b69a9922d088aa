package up

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/cryptsetup"
	"github.com/srpinit/srpinit/internal/linux/devmapper"
	"github.com/srpinit/srpinit/internal/linux/tool"
	"github.com/srpinit/srpinit/internal/volume"
	"github.com/srpinit/srpinit/internal/wire"
)

// sourcesOf returns a mount's source, and those of its containers.
func sourcesOf(m config.Mount) []config.Source {
	sources := []config.Source{m.Source}
	for _, c := range m.Containers() {
		sources = append(sources, c.Source)
	}
	return sources
}

// containersOf spells the sources of a mount's containers, for the record.
func containersOf(m config.Mount) string {
	var names []string
	for _, c := range m.Containers() {
		names = append(names, c.Source.String())
	}
	return strings.Join(names, " ")
}

// open opens a container or activates volumes on the way to m, and reports whether the search for m can go on.
func (s *survey) open(ctx context.Context, m *mount, closed *volume.ClosedError) bool {
	if err := s.obstacle(m); err != nil {
		m.set(Fail, err)
		return false
	}
	verdict := s.judgeBases(ctx, m, closed.Bases)
	err := verdict.refusal
	switch {
	case verdict.wait != nil:
		m.set("", verdict.wait)
		return false
	case err != nil:
	case s.dry:
		err = closed.Try(ctx)
	default:
		s.clearSevered(ctx)
		err = s.alone(closed.Bases, func() error {
			limited, cancel := errcode.WithTimeout(ctx, s.Config.Timeout)
			defer cancel()
			return closed.Open(limited)
		})
	}
	if err != nil {
		err = fmt.Errorf("%s: %w", closed.What, err)
	}
	switch {
	case err != nil && closed.PassOver != nil:
		closed.PassOver(err)
	case err != nil:
		m.set(Fail, s.explainLayer(err))
		return false
	case s.dry: // what is inside cannot be seen
		m.set(Mount, nil)
		return false
	}
	return true
}

// isFinalFailure reports whether a search has met something in a layer that only a person can mend.
func isFinalFailure(err error) bool {
	_, missing := errors.AsType[tool.MissingError](err)
	finals := []error{cryptsetup.ErrNoKey, volume.ErrNotContainer, volume.ErrOutside, volume.ErrTwins, volume.ErrNoVolume}
	return !errors.Is(err, volume.ErrMissing) &&
		(missing || slices.ContainsFunc(finals, func(final error) bool { return errors.Is(err, final) }))
}

// layerAdvice has the code and the next step for the failures of layers. The first that fits counts.
var layerAdvice = []struct {
	cause error
	code  errcode.Code
	next  string
}{
	{cryptsetup.ErrNoKey, errcode.BadInput, "Check key_file in the config file."},
	{cryptsetup.ErrWrongKey, errcode.Failed, "All of the file is the key, even a newline at its end."},
	{volume.ErrPartial, errcode.NotFound, "Attach all the disks of the group; srpinit never activates a part of one."},
	{volume.ErrLocked, errcode.BadInput, "Add a key_file. If its source is inside, list the container in luks."},
	{volume.ErrNotContainer, errcode.Failed, "srpinit never formats a disk. Name the container in luks, by its own UUID."},
	{volume.ErrOutside, errcode.Failed, "Correct source or luks. What you wrote there might not be encrypted."},
	{volume.ErrPhysicalVolume, errcode.BadInput, "Name one of its logical volumes, as /dev/GROUP/VOLUME."},
	{volume.ErrTwins, errcode.Failed, "Leave one out of luns, or give it a name and UUIDs of its own with vgimportclone."},
	{volume.ErrNoVolume, errcode.NotFound, "`lvs` shows the volumes."},
	{volume.ErrIgnored, errcode.NotFound, "`pvs` may say why. lvm ignores what global_filter rejects, the groups of " +
		"other hosts, and a path of a disk that multipath knows."},
	{volume.ErrNameTaken, errcode.InUse, "That is another disk, or another path to this one. Rename or release it."},
	{volume.ErrLostDisk, errcode.InUse, "Stop what uses it, and run `srpinit up` again."},
	{tool.ErrRunning, errcode.TimedOut, "`srpinit status` shows whether its disks work."},
	{fs.ErrPermission, errcode.Failed, "Mounting needs root."},
}

// adviceOn returns the code and the next step for a failure of a layer or of a program. next is empty if there is none.
func (s *survey) adviceOn(err error) (code errcode.Code, next string) {
	_, missing := errors.AsType[tool.MissingError](err)
	if s.Patient && (missing || errors.Is(err, volume.ErrLocked) || errors.Is(err, volume.ErrPhysicalVolume)) {
		return errcode.Failed, "The u-root image has no lvm, cryptsetup or fsck. Boot with dracut or initramfs-tools."
	} else if missing {
		return errcode.Failed, "Install the package that has it."
	}
	for _, a := range layerAdvice {
		if errors.Is(err, a.cause) {
			return a.code, a.next
		}
	}
	return errcode.Failed, ""
}

func (s *survey) explainLayer(err error) error {
	if errcode.Hint(err) != "" && !errors.Is(err, volume.ErrLostDisk) { // it has been explained
		return err
	}
	code, next := s.adviceOn(err)
	return errcode.Wrap(code, err, next)
}

// leavePaths deactivates the idle logical volumes that udev has activated on single paths of a disk, which keep it from
// its map. It reports whether it has.
func (s *survey) leavePaths(ctx context.Context, paths []volume.Disk) bool {
	held := heldPaths(paths)
	layers := devmapper.On(held...)
	keyed := slices.ContainsFunc(layers, devmapper.Layer.IsContainer) // we may have no key to open it again
	if s.dry || len(layers) == 0 || keyed || !volume.Idle(ctx, held...) {
		return false
	}
	if err := volume.Release(ctx, held...); err != nil {
		s.log().Warn().Msg(wire.Line("a volume group stays on a single path: " + err.Error()))
		return false
	}
	s.log().Info().Str("device", held[0].Path).Msg("deactivated a volume group on a single path, to use its multipath map")
	return true
}

// heldPaths returns those that have layers on them, and not through a map.
func heldPaths(paths []volume.Disk) (held []blockdev.Device) {
	for _, d := range paths {
		if len(d.Mappers("mpath-")) == 0 && d.HasLayers() {
			held = append(held, d.Device)
		}
	}
	return held
}

// openedFor returns the UUIDs of the containers that m has key files for. No other may be closed with it.
func openedFor(m *mount) string {
	var uuids []string
	for _, l := range m.search.Containers {
		uuids = append(uuids, l.UUID)
	}
	return strings.Join(uuids, " ")
}

// closeContainers closes those of a mount that has gone, with what is in them, unless any of that is in use.
func (s *survey) closeContainers(ctx context.Context, made mountRecord) {
	if s.dry || made.Opened == "" {
		return
	}
	for _, l := range devmapper.All(s.Root) {
		if !slices.Contains(strings.Fields(made.Opened), l.UUID) || !l.Exists() ||
			!s.worksBeneath(ctx, l.Device.Path) || !volume.Idle(ctx, l.Device) {
			continue
		}
		if err := volume.Release(ctx, l.Device); err != nil {
			s.log().Warn().Msg(wire.Line(fmt.Sprintf("%v stays open: %v", l, err)))
		} else {
			s.log().Info().Msg("released " + l.String())
		}
	}
}
