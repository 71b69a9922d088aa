// Package cryptsetup opens and closes LUKS containers with the system's cryptsetup.
// Only that program reads a key, so this process never has one.
package cryptsetup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/tool"
)

const program = "cryptsetup"

// Why a container stays closed.
var (
	ErrNoKey    = errors.New("cannot use the key file")
	ErrWrongKey = errors.New("it does not take the key")
)

// Ready fails if the machine at root lacks the program or the key file.
// A file that only root may see passes, so that anyone can make a dry run.
func Ready(root, keyFile string) error {
	if _, err := tool.Find(root, program); err != nil {
		return err
	}
	info, err := os.Stat(keyFile)
	switch {
	case errors.Is(err, fs.ErrPermission):
	case err != nil:
		return fmt.Errorf("%w %s: %w", ErrNoKey, keyFile, errors.Unwrap(err))
	case !info.Mode().IsRegular():
		return fmt.Errorf("%w %s: it is not a regular file", ErrNoKey, keyFile)
	case info.Size() == 0:
		return fmt.Errorf("%w %s: it is empty", ErrNoKey, keyFile)
	}
	return nil
}

// Open opens the container on d as /dev/mapper/name.
func Open(ctx context.Context, d blockdev.Device, name, keyFile string, readOnly bool) error {
	if readOnly {
		return open(ctx, d, keyFile, "--readonly", "--", d.Path, name)
	}
	return open(ctx, d, keyFile, "--", d.Path, name)
}

// TryKey fails as [Open] would with a wrong key, and opens nothing.
func TryKey(ctx context.Context, d blockdev.Device, keyFile string) error {
	if unix.Access(keyFile, unix.R_OK) != nil {
		return Ready(d.Root, keyFile)
	}
	return open(ctx, d, keyFile, "--test-passphrase", "--", d.Path)
}

func open(ctx context.Context, d blockdev.Device, keyFile string, args ...string) error {
	const noPermission = 2 // cryptsetup(8)
	if err := Ready(d.Root, keyFile); err != nil {
		return err
	}
	_, err := tool.Run(ctx, d.Root, program, append([]string{"open", "--type", "luks", "--key-file", keyFile}, args...)...)
	if exit, failed := errors.AsType[*tool.ExitError](err); failed && exit.Code == noPermission {
		return fmt.Errorf("%w in %s", ErrWrongKey, keyFile)
	}
	return err
}

// Close closes a container on the machine at root. cryptsetup refuses one that is open.
func Close(ctx context.Context, root, name string) error {
	_, err := tool.Run(ctx, root, program, "close", "--", name)
	return err
}
