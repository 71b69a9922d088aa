package multipath

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/wire"
)

// Obstacle says why a map would not send I/O through one of its paths. It is empty if the map would.
// Without multipathd, the kernel is asked.
func (d Daemon) Obstacle(ctx context.Context, m Map, path blockdev.Device) (string, error) {
	rows, err := d.table(ctx, "paths", "%d", "%t|%T")
	if errors.Is(err, ErrNotRunning) {
		return m.obstacle(path)
	} else if err != nil {
		return "", err
	}
	inMap, checked, _ := strings.Cut(rows[filepath.Base(path.Path)], "|")
	switch {
	case inMap == "":
		return "multipathd does not watch it", nil
	case checked == "ghost":
		return "it is on standby", nil
	case inMap != "active" || slices.Contains([]string{"faulty", "shaky", "delayed", "i/o timeout"}, checked):
		return wire.Line(fmt.Sprintf("multipathd shows it as %s and %s", inMap, checked)), nil
	}
	return "", nil
}

func (m Map) obstacle(path blockdev.Device) (string, error) {
	failed, err := m.FailedPaths()
	if slices.Contains(failed, path.Path) {
		return "the map has marked it as failed", nil
	}
	return "", err
}

// Member is a path of a map. It stays valid when the path's device has gone.
type Member struct {
	Map    Map
	Device blockdev.Device
	number string // MAJOR:MINOR
}

// MemberOf returns d as a path of its map, if it has one.
func MemberOf(d blockdev.Device) (Member, bool) {
	m, mapped := MapOn(d)
	return Member{Map: m, Device: d, number: d.Sysfs().Text("dev")}, mapped
}

// Evict takes a path out of its map, and so waits for the I/O that is in flight on it.
// It asks multipathd if that runs, and otherwise changes the map's table.
func (d Daemon) Evict(ctx context.Context, p Member) error {
	_, err := d.ask(ctx, "del path "+filepath.Base(p.Device.Path))
	if errors.Is(err, ErrNotRunning) {
		err = p.Map.dropPath(p.number)
	}
	if err != nil && slices.Contains(p.Map.Paths(), p.Device.Path) { // otherwise multipathd has been quicker
		return fmt.Errorf("take %s out of %s: %w", p.Device.Path, p.Map.Name(), err)
	}
	return nil
}
