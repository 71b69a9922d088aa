package ibsrp

import (
	"context"
	"os"
	"path/filepath"

	"github.com/srpinit/srpinit/internal/blockdev"
)

// Logout flushes a session's disks, removes it and waits until it has gone. With force, it does so whatever that loses.
func (d Driver) Logout(ctx context.Context, s Session, force bool) error {
	unlock, err := d.lock(ctx, s.Port.String())
	if err != nil {
		return err
	}
	defer unlock()
	now, ok := d.readSession(s.Name)
	if ok && now.inode == s.inode {
		if err := d.remove(ctx, now, force); err != nil {
			return err
		}
	}
	_ = os.Remove(d.recordPath(s)) // if there is one; left behind, it would match no host
	return poll(ctx, "the kernel to remove "+s.Name, func() (bool, error) { return !d.exists(s), nil })
}

func (d Driver) remove(ctx context.Context, s Session, force bool) error {
	if s.State == "blocked" && !force {
		return blockdev.ErrBlocked
	}
	var claims blockdev.Claims
	defer claims.Release()
	disks, _ := d.Disks(s)
	for _, disk := range disks {
		if force && s.State != Running { // even opening it could hang
			break
		}
		if err := claims.Add(d.Block(disk.Device), s.State == Running, force); err != nil {
			return err
		}
	}
	return d.Store(context.WithoutCancel(ctx), filepath.Join(d.remote(s).Path, "delete"), "1") // even after a long flush
}
