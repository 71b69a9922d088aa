package multipath

import (
	"context"
	"path/filepath"
)

// Size returns the map's size in bytes.
func (m Map) Size() int64 { return 512 * int64(m.Sysfs().Number("size")) }

// ReadOnly reports whether the map refuses writes.
func (m Map) ReadOnly() bool { return m.Sysfs().Number("ro") != 0 }

// Resize gives a map the size of its paths, which must all have the same.
func (d Daemon) Resize(ctx context.Context, m Map) error { return d.tell(ctx, "resize", m) }

// Reload makes a map's table again, which is writable if its paths are.
func (d Daemon) Reload(ctx context.Context, m Map) error { return d.tell(ctx, "reload", m) }

// StopQueueing has a map fail its I/O when it has no path.
func (d Daemon) StopQueueing(ctx context.Context, m Map) error {
	return d.tell(ctx, "disablequeueing", m)
}

// tell names the map by its device, as an alias may have blanks.
func (d Daemon) tell(ctx context.Context, verb string, m Map) error {
	_, err := d.ask(ctx, verb+" map "+filepath.Base(m.Path))
	return err
}
