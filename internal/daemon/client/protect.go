package client

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
)

// Neither driver can change a device's own read-only flag. So the daemon makes a write-protected LUN's device writable,
// and its clients switch the flag that `blockdev --setro` does. An empty file marks each device on which they have
// set it, so that they never clear an administrator's.

func (b *Backend) protectionMark(device string) string {
	return filepath.Join(b.client.Dir.Sessions(), filepath.Base(device)+".protected")
}

func (b *Backend) hasProtected(device string) bool {
	_, err := os.Lstat(b.protectionMark(device))
	return err == nil
}

// hasModeOf reports whether neither protect nor unprotect has anything to do for a disk.
func (b *Backend) hasModeOf(d backend.Disk) bool {
	if !d.ReadOnly {
		return !b.hasProtected(d.Device)
	}
	_, readOnly := b.readDevice(d.Device)
	return readOnly
}

// protect makes a device read-only, unless it is.
func (b *Backend) protect(device string) error {
	if _, readOnly := b.readDevice(device); readOnly {
		return nil
	}
	markErr := os.WriteFile(b.protectionMark(device), nil, 0o600)
	protectErr := b.driver.Block(device).Protect()
	if markErr != nil {
		markErr = fmt.Errorf("record that %s is write-protected: %w", device, markErr)
	}
	return errors.Join(protectErr, markErr)
}

// unprotect undoes protect.
func (b *Backend) unprotect(device string) error {
	if !b.hasProtected(device) {
		return nil
	}
	err := b.driver.Block(device).Unprotect()
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		err = os.Remove(b.protectionMark(device))
	}
	if errors.Is(err, fs.ErrNotExist) { // another client has been quicker
		return nil
	}
	return err
}

// unprotectRemoved undoes protect for those of a session's devices that no session has now.
// An NBD device outlives its session, and would stay read-only for its next user.
func (b *Backend) unprotectRemoved(ctx context.Context, before backend.Attachment) {
	devices := slices.DeleteFunc(devicesOf(before), func(device string) bool { return !b.hasProtected(device) })
	if len(devices) == 0 {
		return
	}
	attached, err := b.client.List(ctx)
	if err != nil {
		return // the marks stay, so the next login that gets one of the devices does it
	}
	kept := devicesOf(attached...)
	for _, device := range devices {
		if slices.Contains(kept, device) {
			continue
		}
		if err := b.unprotect(device); err != nil {
			b.log.Warn().Err(err).Str("device", device).Msg("the unused device stays read-only")
		}
	}
}

func devicesOf(attached ...backend.Attachment) (devices []string) {
	for _, a := range attached {
		for _, d := range a.Disks {
			if d.Device != "" {
				devices = append(devices, d.Device)
			}
		}
	}
	return devices
}
