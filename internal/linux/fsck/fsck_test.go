package fsck_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/fsck"
	"github.com/srpinit/srpinit/internal/linux/tool"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// start runs a script as the fsck.ext4 of a machine that has it only in /sbin.
func start(t *testing.T, script string, repair bool) *fsck.Check {
	root := t.TempDir()
	t.Setenv("PATH", "/bin")
	check.NoError(t, os.Mkdir(root+"/sbin", 0o755))
	check.NoError(t, os.WriteFile(root+"/sbin/fsck.ext4", []byte("#!/bin/sh\n"+script), 0o755))
	c, err := fsck.Start(blockdev.Device{Root: root, Path: "/dev/sda"}, "ext4", repair)
	check.NoError(t, err)
	t.Cleanup(c.Close)
	return c
}

func TestExitCodes(t *testing.T) {
	for _, tc := range []struct {
		end     string
		repair  bool
		repairs string
		err     error
	}{
		{"exit 0", true, "", nil},
		{"exit 1", true, "-a /dev/sda \ufffd[2J", nil},
		{"exit 3", true, "-a /dev/sda \ufffd[2J", nil},
		{"exit 1", false, "", fsck.ErrDamaged},
		{"exit 5", true, "", fsck.ErrDamaged},
		{"exit 8", true, "", fsck.ErrUnchecked},
		{"exit 32", true, "", fsck.ErrUnchecked},
		{"kill -KILL $$", true, "", fsck.ErrUnchecked},
	} {
		repairs, err := start(t, `printf '%s\n' "$*"; printf '\033[2J' >&2; `+tc.end, tc.repair).Wait(t.Context())
		check.That(t, repairs == tc.repairs && errors.Is(err, tc.err), "%+v: got %q, %v", tc, repairs, err)
		if !tc.repair {
			check.ErrorHas(t, err, "-n /dev/sda")
		}
	}
}

func TestACheckOutlivesItsContext(t *testing.T) {
	gate := filepath.Join(t.TempDir(), "gate")
	check.NoError(t, unix.Mkfifo(gate, 0o600))
	c := start(t, "read word <"+gate+"; echo $word; exit 1", true)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := c.Wait(ended)
	check.ErrorIs(t, err, tool.ErrRunning)
	check.NoError(t, os.WriteFile(gate, []byte("finished\n"), 0o600))
	repairs, err := c.Wait(t.Context())
	check.NoError(t, err)
	check.Equal(t, repairs, "finished")
}

func TestAMissingProgram(t *testing.T) {
	_, err := fsck.Start(blockdev.Device{Root: t.TempDir(), Path: "/dev/sda"}, "ext4", true)
	check.ErrorIs(t, err, tool.MissingError("fsck.ext4"))
}
