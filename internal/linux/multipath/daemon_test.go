package multipath

import (
	"encoding/binary"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// serve answers each command from a table, and any other with a failure. The lab suite asks the real multipathd.
func serve(t *testing.T, answers map[string]string) Daemon {
	root, err := os.MkdirTemp("", "mp") //nolint:usetesting // a socket's path must be short
	check.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(root) })
	check.NoError(t, os.Mkdir(root+"/run", 0o755))
	check.NoError(t, os.WriteFile(root+"/run/multipathd.pid", nil, 0o600))
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", root+"/run/multipathd.socket")
	check.NoError(t, err)
	var server sync.WaitGroup
	t.Cleanup(func() {
		_ = listener.Close()
		server.Wait()
	})
	server.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			var size uint64
			_ = binary.Read(conn, binary.NativeEndian, &size)
			command, _ := io.ReadAll(io.LimitReader(conn, int64(size)))
			answer, known := answers[string(command[:max(len(command), 1)-1])]
			if !known {
				answer = "fail\n"
			}
			_ = binary.Write(conn, binary.NativeEndian, uint64(len(answer)+1))
			_, _ = io.WriteString(conn, answer+"\x00")
			_ = conn.Close()
		}
	})
	return Daemon{root}
}

func TestQueueTime(t *testing.T) {
	for row, want := range map[string]time.Duration{
		"12 chk|1 queue_if_no_path": 2 * time.Minute, "7 sec|1 queue_if_no_path": 7 * time.Second,
		"on|1 queue_if_no_path": Forever, "-|1 queue_if_no_path": Forever, "-|0": 0, "off|0": 0,
	} {
		d := serve(t, map[string]string{
			"show maps raw format %d|%Q|%f": "dm-1|off|0\ndm-2|" + row + "\n",
			"show config local":             "defaults {\n\tmax_polling_interval 40\n\tpolling_interval 10\n}\n",
		})
		got, err := d.QueueTime(t.Context(), Map{blockdev.Device{Path: "/dev/dm-2"}})
		check.That(t, err == nil && got == want, "%s: got %v, %v", row, got, err)
	}
}

func TestJoinTakesNoOtherDevice(t *testing.T) {
	d := serve(t, map[string]string{"show paths raw format %d|%w": "sda|3a\nsdb|3a\nsdc|3a\nsdd|\n", "add map 3a": "ok\n"})
	var paths []blockdev.Device
	for _, name := range []string{"sda", "sdb", "sdc", "sdd"} {
		check.NoError(t, os.MkdirAll(filepath.Join(d.Root, "sys/class/block", name), 0o755))
		paths = append(paths, blockdev.Device{Root: d.Root, Path: "/dev/" + name})
	}
	check.NoError(t, d.Join(t.Context(), paths[:2], paths[:3]))
	check.ErrorIs(t, d.Join(t.Context(), paths[:2], paths[:2]), ErrStranger)
	check.Equal(t, check.ErrorAs[AwaitsUdev](t, d.Join(t.Context(), paths, paths)).Device, "/dev/sdd")
	check.ErrorIs(t, Daemon{t.TempDir()}.Join(t.Context(), paths, paths), ErrNotRunning)
}
