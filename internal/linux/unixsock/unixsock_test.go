package unixsock

import (
	"io/fs"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestListen(t *testing.T) {
	t.Chdir(t.TempDir())
	defer syscall.Umask(syscall.Umask(0))
	for _, path := range []string{"a b.sock", "@abstract"} {
		stale, err := net.ListenUnix("unix", &net.UnixAddr{Name: "./" + path})
		check.NoError(t, err)
		stale.SetUnlinkOnClose(false)
		_, err = Listen(t.Context(), path)
		check.ErrorIs(t, err, syscall.EADDRINUSE)
		check.NoError(t, stale.Close())

		listener, err := Listen(t.Context(), path)
		check.NoError(t, err)
		info, err := os.Stat(path)
		check.NoError(t, err)
		check.Equal(t, info.Mode(), fs.ModeSocket|0o600)

		check.NoError(t, os.Remove(path))
		successor, err := Listen(t.Context(), path)
		check.NoError(t, err)
		check.NoError(t, listener.Close())
		_, err = os.Stat(path)
		check.NoError(t, err)
		check.NoError(t, successor.Close())
		_, err = os.Stat(path)
		check.ErrorIs(t, err, fs.ErrNotExist)
	}
	check.NoError(t, os.WriteFile("precious", []byte("data"), 0o600))
	for _, path := range []string{"precious", "precious/disk.sock", "missing/disk.sock", strings.Repeat("x", 108)} {
		_, err := Listen(t.Context(), path)
		check.ErrorIs(t, err, ErrPath)
	}
}
