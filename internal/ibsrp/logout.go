package ibsrp

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// The reasons why a logout needs force.
var (
	ErrHeld    = errors.New("is mounted or held")
	ErrBlocked = errors.New("the path is down, and writes may be waiting for it")
	ErrFlush   = errors.New("cannot flush")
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
		return ErrBlocked
	}
	disks, _ := d.Disks(s)
	for _, disk := range disks {
		if force && s.State != Running {
			break
		}
		// The claim fails if a file system, swap, RAID or a mapper has the disk or a partition, and keeps them off.
		f, err := d.open(disk, unix.O_EXCL)
		if errors.Is(err, unix.EBUSY) && force {
			f, err = d.open(disk, 0)
		}
		if err == nil {
			defer f.Close()
			if s.State == Running {
				err = f.Sync()
			}
		}
		switch {
		case errors.Is(err, unix.EBUSY):
			return fmt.Errorf("%s %w%s", disk.Device, ErrHeld, d.holders(disk))
		case err != nil && !force && s.State == Running:
			return fmt.Errorf("%w %s: %w", ErrFlush, disk.Device, err)
		}
	}
	return d.Store(context.WithoutCancel(ctx), filepath.Join(d.remote(s).Path, "delete"), "1") // even after a long flush
}

func (d Driver) holders(disk Disk) string {
	if names := d.class("block", filepath.Base(disk.Device)).List("holders", "*"); len(names) > 0 {
		return " by " + strings.Join(names, ", ")
	}
	return ""
}
