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
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/volume"
	"github.com/srpinit/srpinit/internal/wire"
)

// pathVerdict says whether a volume may be mounted through the device that it has now. One field is set at most.
type pathVerdict struct{ refusal, wait, warning error }

// Why a disk gets no map from us.
var (
	errUnvouched = errors.New("only the WWID says that its paths at different targets lead to one disk")
	errMounted   = errors.New("one of its paths is mounted")
	errLayered   = errors.New("a logical volume or a container is in use on one of its paths")
	errNotSCSI   = errors.New("dm-multipath takes only the kernel's disks")
	errJoining   = errors.New("multipathd has not joined its disk's paths yet")
)

// mapDeadline returns when to stop waiting for a map.
// It is our choice that multipathd gets two thirds of the time that is left, so that one path can still be mounted.
func (s *survey) mapDeadline(ctx context.Context) time.Time {
	left := s.Config.Timeout
	if deadline, ok := ctx.Deadline(); ok {
		left = min(left, time.Until(deadline))
	}
	return time.Now().Add(left * 2 / 3)
}

// judgeBases is judgePaths for all the LUNs and partitions beneath a volume. It leaves their warnings in m.
func (s *survey) judgeBases(ctx context.Context, m *mount, bases []volume.Volume) (all pathVerdict) {
	if m.found.IsZero() {
		m.found, m.mapDue = time.Now(), s.mapDeadline(ctx)
	}
	for _, v := range bases {
		if _, judged := m.judged[v.Path]; judged {
			continue
		}
		verdict := s.judgePaths(ctx, m, v)
		if verdict.refusal != nil {
			return verdict
		}
		if verdict.wait == nil {
			m.judged[v.Path] = verdict.warning
		}
		all.wait = cmp.Or(all.wait, verdict.wait)
	}
	return all
}

// judgePaths asks for the disk's map, if it should have one.
func (s *survey) judgePaths(ctx context.Context, m *mount, v volume.Volume) pathVerdict {
	paths := s.withItsWWID(v)
	clash, mode := volume.Clash(v.Disk, paths), s.Config.Multipath
	required := mode == config.MultipathRequired && v.Disk.Kernel
	if v.Map != nil {
		if clash == nil && !slices.ContainsFunc(paths, func(d volume.Disk) bool { return d.Down }) {
			s.leavePaths(ctx, v.Paths)
		}
		return s.judgeMap(ctx, v, paths, clash)
	}
	if mode == config.MultipathOff && clash == nil {
		return pathVerdict{}
	}

	obstacle := clash
	if obstacle == nil {
		obstacle = s.askForMap(ctx, v, paths, required, required || time.Now().Before(m.mapDue))
	}
	switch retryable := !isFinal(obstacle); {
	case obstacle == nil:
		return pathVerdict{}
	case retryable && (required || time.Now().Before(m.mapDue)):
		return pathVerdict{
			wait: errcode.Wrap(errcode.TimedOut, obstacle,
				"`multipathd show paths` and multipathd's log show its progress."),
		}
	case required && errors.Is(obstacle, multipath.ErrNotRunning) && s.Patient:
		return pathVerdict{wait: errcode.Wrap(errcode.TimedOut, obstacle, afterNoMap(obstacle))}
	case required:
		return pathVerdict{
			refusal: errcode.Wrap(errcode.Failed, fmt.Errorf("multipath is required, but %w", obstacle), afterNoMap(obstacle)),
		}
	case clash != nil:
		return pathVerdict{
			warning: errcode.Wrap(errcode.Failed, fmt.Errorf("only the named path is used, as %w", clash), backend.AfterClash),
		}
	case len(paths) == 1:
		return pathVerdict{}
	}
	return pathVerdict{warning: errcode.Wrap(errcode.Failed,
		fmt.Errorf("the disk has several paths but no dm-multipath device, so only this one is used: %w",
			obstacle), afterNoMap(obstacle))}
}

// judgeMap judges a volume whose map is already there.
func (s *survey) judgeMap(ctx context.Context, v volume.Volume, paths []volume.Disk, clash error) pathVerdict {
	switch {
	case clash != nil:
		err := fmt.Errorf("the map %s may join different disks, as %w", v.Map.Path, clash)
		next := "Remove it with `multipath -f " + v.Map.Name() + "`. " + backend.AfterClash
		return pathVerdict{refusal: errcode.Wrap(errcode.Failed, err, next)}
	case !v.Map.Ready():
		return pathVerdict{wait: errcode.Wrap(errcode.TimedOut, errJoining, "")}
	case !volume.Vouched(paths):
		return s.judgeUnvouchedMap(ctx, v)
	}
	return pathVerdict{}
}

// judgeUnvouchedMap judges a map that another program has made over several targets. That is right for the controllers
// of one array, and wrong for clones. A file that mounts a LUN of each takes them for different disks.
func (s *survey) judgeUnvouchedMap(ctx context.Context, v volume.Volume) pathVerdict {
	paths := volume.WithWWID(v.Disk, s.disks(s.all, s.named(ctx))) // also with the targets that are yet to answer
	if volume.Vouched(paths) {
		return pathVerdict{}
	}
	sources := make(map[string]bool)
	var all []config.Source
	for _, e := range s.Desired.Mounts {
		all = append(all, sourcesOf(e)...)
	}
	for _, source := range all {
		for _, d := range paths {
			switch {
			case source.Kind == "" && d.NamedBy(source):
				sources[fmt.Sprintf("%s/%d", source.Value, d.LUN)] = true
			case source.Kind == "DEVICE" && d.NamedBy(source):
				sources[fmt.Sprintf("%s/%d", slices.Concat(d.Targets, []string{d.Controller})[0], d.LUN)] = true
			}
		}
	}
	if len(sources) > 1 {
		names := strings.Join(slices.Sorted(maps.Keys(sources)), " and ")
		err := fmt.Errorf("the map %s joins %s, which both have the WWID %s", v.Map.Path, names, v.Disk.WWID)
		return pathVerdict{refusal: errcode.Wrap(errcode.Failed, err,
			"If they are one disk, list their addresses under one target. Otherwise: "+backend.AfterClash)}
	}
	err := fmt.Errorf("the map joins several targets, and %w", errUnvouched)
	return pathVerdict{warning: errcode.Wrap(errcode.Failed, err,
		"If they lead to one disk, list their addresses under one target.")}
}

// withItsWWID returns v's paths, and the other devices with its WWID, such as those outside --via.
func (s *survey) withItsWWID(v volume.Volume) []volume.Disk {
	paths := slices.Clone(v.Paths)
	for _, d := range volume.WithWWID(v.Disk, s.disks(s.all, nil)) {
		if !slices.ContainsFunc(paths, func(p volume.Disk) bool { return p.Device == d.Device }) {
			paths = append(paths, d)
		}
	}
	return paths
}

// askForMap says why v has no map yet. It returns nil if v needs none, or in a dry run would get one.
// awaited says that there is still time for the map.
func (s *survey) askForMap(ctx context.Context, v volume.Volume, paths []volume.Disk, required, awaited bool) error {
	var all, running []blockdev.Device
	for _, d := range paths {
		all = append(all, d.Device)
		if !d.Down && d.Size > 0 {
			running = append(running, d.Device)
		}
	}
	daemon := s.host.Kernel.Multipathd()
	switch {
	case slices.ContainsFunc(paths, func(d volume.Disk) bool { return !d.Kernel }):
		return errNotSCSI
	case slices.ContainsFunc(paths, func(d volume.Disk) bool { return d.Mounted }):
		return errMounted
	case !volume.Vouched(paths):
		return errUnvouched
	case !daemon.Running(ctx):
		return multipath.ErrNotRunning
	case s.dry:
		return nil
	case (len(paths) > 1 || required) && len(heldPaths(paths)) > 0:
		if _, err := daemon.Seen(ctx, running); err != nil {
			return err
		}
		if !awaited || !s.leavePaths(ctx, paths) {
			return errLayered
		}
		return errJoining
	case len(paths) > 1 || required:
		if err := daemon.Join(ctx, running, all); err != nil {
			return err
		}
		return errJoining
	}
	// multipathd may take a single path by itself, and would then be racing with the mount.
	_, err := daemon.Seen(ctx, running)
	if _, mapped := multipath.MapOn(v.Disk.Device); mapped {
		return errJoining
	}
	return err
}

// isFinal reports whether waiting for a map is no use.
func isFinal(obstacle error) bool {
	finals := []error{volume.ErrClash, errUnvouched, errMounted, errLayered, errNotSCSI}
	return multipath.Final(obstacle) || slices.ContainsFunc(finals, func(final error) bool {
		return errors.Is(obstacle, final)
	})
}

func afterNoMap(obstacle error) string {
	switch {
	case errors.Is(obstacle, multipath.ErrNotRunning):
		return "Start multipathd, or set multipath to off."
	case errors.Is(obstacle, multipath.ErrBlacklisted):
		return "Change the blacklist in /etc/multipath.conf, or set multipath to off."
	case errors.Is(obstacle, volume.ErrClash):
		return backend.AfterClash
	case errors.Is(obstacle, errUnvouched), errors.Is(obstacle, multipath.ErrStranger):
		return "If they lead to one disk, list their addresses under one target, or make the map with `multipath`."
	case errors.Is(obstacle, errNotSCSI):
		return "Name all its addresses in one target, whose session then uses them all."
	}
	return "`srpinit doctor` and multipathd's log may say more."
}

// reviewMap warns once of a mount's map that would give up early.
func (s *survey) reviewMap(ctx context.Context, m *mount, device string) {
	if m.reviewed {
		return
	}
	m.reviewed = true
	for _, d := range s.block(device).Foundation() {
		if under, mapped := multipath.MapUnder(d); mapped && under.Device == d {
			s.warn(m, device, s.host.Kernel.CheckMap(ctx, under))
		}
	}
}

// warn logs a doubt about a mount, unless err is nil.
func (s *survey) warn(m *mount, device string, err error) {
	if err != nil {
		next := errcode.Hint(err)
		s.log().Warn().Str("mount", m.Name).Str("device", device).Msg(wire.Line(err.Error() + ". " + next))
	}
}

// awaitMaps fits the timers of the new paths to the maps that multipathd puts them in.
func (r *run) awaitMaps(ctx context.Context) error {
	var sessions []backend.Attachment
	for _, t := range r.targets {
		fresh := t.Action == LogIn || len(t.addedLUNSteps(false)) > 0
		for _, a := range t.Sessions {
			a.Reused = !fresh // a second attempt reuses the paths of the first
			sessions = append(sessions, a)
		}
	}
	return r.withHost(func(h *attach.Host) error {
		h.Kernel.AwaitMaps(ctx, sessions)
		return nil
	})
}
