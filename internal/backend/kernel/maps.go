package kernel

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/multipath"
	"github.com/srpinit/srpinit/internal/support/bytesize"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
)

// followTime is our choice: how long udev and multipathd get to pass a path's write protection on to its map.
const followTime = 30 * time.Second

// resizeTime is our choice: how long multipathd may refuse to resize a map, as it can amid other changes to it.
const resizeTime = 10 * time.Second

// mapsOf returns the maps on some LUNs of a session, or on all if none is named.
func (b *Backend) mapsOf(a backend.Attachment, luns ...uint64) []multipath.Map {
	var devices []string
	for _, d := range a.Disks {
		if len(luns) == 0 || slices.Contains(luns, d.Number) {
			devices = append(devices, d.Device)
		}
	}
	return b.driver.MapsOn(devices)
}

// followWithMaps gives the maps on the sessions' disks the size and the write protection of their paths.
func (r *refresh) followWithMaps(ctx context.Context, looks []*look) {
	var sound []string
	for _, l := range looks {
		for _, d := range l.disks {
			if fault, _ := r.faultOf(l.Session, d, findingOf(l.survey, d.Number)); fault == "" {
				sound = append(sound, d.Device)
			}
		}
	}
	for _, l := range looks {
		if err := r.driver.ProtectMaps(l.Session); err != nil {
			r.failures = append(r.failures, err)
		}
	}
	for _, m := range r.driver.MapsOn(r.changes.protection) {
		if err := r.protectMap(ctx, m); err != nil {
			r.failures = append(r.failures, err)
		}
	}
	for _, m := range r.driver.MapsOn(sound) {
		if err := r.growMap(ctx, m); err != nil {
			r.failures = append(r.failures, err)
		}
	}
}

func (b *Backend) growMap(ctx context.Context, m multipath.Map) error {
	before := m.Size()
	var grown, behind []string
	for _, path := range m.Paths() {
		if b.driver.Block(path).Sysfs().Number("size") > m.Sysfs().Number("size") {
			grown = append(grown, path)
		} else {
			behind = append(behind, path)
		}
	}
	if len(grown) == 0 || before == 0 {
		return nil
	}
	keeps := fmt.Sprintf("the map %s keeps its size of %s", m.Name(), bytesize.Format(before))
	if len(behind) > 0 {
		return errcode.Wrap(errcode.Failed, fmt.Errorf("%s, as its path %s has not grown", keeps, behind[0]),
			"Run `srpinit rescan` for all its paths when they are running. The daemon does that by itself.")
	}
	err := b.Multipathd().Resize(ctx, m)
	for began := time.Now(); err != nil && !multipath.Final(err) && time.Since(began) < resizeTime && ctx.Err() == nil; {
		ctxtime.Sleep(ctx, resizeTime/10)
		err = b.Multipathd().Resize(ctx, m)
	}
	if err != nil {
		return errcode.Wrap(errcode.Failed, fmt.Errorf("%s: %w", keeps, err),
			"See that multipathd is running, and rescan again.")
	}
	b.log.Info().Str("map", m.Name()).Str("size", bytesize.Format(m.Size())).Msg("resized a multipath map")
	return nil
}

// protectMap sees that a map is read-only if one of its paths is, and writable if none is. multipathd does the first
// when udev tells it of the paths, which only a rescan waits for.
func (r *refresh) protectMap(ctx context.Context, m multipath.Map) (err error) {
	protected := slices.ContainsFunc(m.Paths(), func(path string) bool {
		return r.driver.Block(path).Sysfs().Number("ro") != 0
	})
	ctx, cancel := context.WithTimeout(ctx, followTime)
	defer cancel()
	switch {
	case m.ReadOnly() == protected:
	case !protected:
		err = r.Multipathd().Reload(ctx, m)
	case !r.Multipathd().Running(ctx):
		err = multipath.ErrNotRunning
	}
	for err == nil && r.thorough && m.ReadOnly() != protected {
		ctxtime.Sleep(ctx, mapPoll)
		err = context.Cause(ctx)
	}
	if err == nil || m.ReadOnly() == protected {
		return nil
	}
	err = fmt.Errorf("the map %s has not followed the write protection of its paths: %w", m.Name(), err)
	return errcode.Wrap(errcode.Failed, err, "`multipath -ll` and multipathd's log may say why.")
}
