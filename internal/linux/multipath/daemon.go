package multipath

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/wire"
)

// Daemon is the multipathd of the machine whose run is in Root.
type Daemon struct{ Root string }

// ErrNotRunning says that there is no multipathd to ask.
var ErrNotRunning = errors.New("multipathd is not running")

const (
	// abstractSocket is that of the running machine. A tree of files has one with a path.
	abstractSocket = "@/org/kernel/linux/storage/multipathd"
	// Our choices.
	answerTime = 10 * time.Second
	maxAnswer  = 32 << 20
)

// dial connects to a running multipathd. It looks for the PID file first,
// because systemd would start a multipathd for any caller of the socket.
func (d Daemon) dial(ctx context.Context) (net.Conn, error) {
	if !sysfs.At(d.Root).Has("run/multipathd.pid") {
		return nil, ErrNotRunning
	}
	address := filepath.Join(d.Root, "run/multipathd.socket")
	if filepath.Clean(d.Root) == "/" {
		address = abstractSocket
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", address)
	if errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ENOENT) {
		return nil, ErrNotRunning
	}
	return conn, err
}

// Running reports whether multipathd is running.
func (d Daemon) Running(ctx context.Context) bool {
	conn, err := d.dial(ctx)
	if err == nil {
		_ = conn.Close() // nothing was sent
	}
	return !errors.Is(err, ErrNotRunning)
}

// ask sends one command. Each message is a size_t, and then that many bytes, of which the last is zero.
func (d Daemon) ask(ctx context.Context, command string) (answer string, err error) {
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	conn, err := d.dial(ctx)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })
	defer stop()
	answer, err = exchange(conn, command)
	switch {
	case err != nil:
		return "", fmt.Errorf("multipathd does not answer %q: %w", command, err)
	case strings.HasPrefix(answer, "fail") || answer == "timeout" || strings.HasPrefix(answer, "permission deny"):
		oneLine := strings.Join(strings.Fields(answer), " ")
		return "", fmt.Errorf("multipathd answers %q with %.200s", command, wire.Printable(oneLine))
	}
	return answer, nil
}

func exchange(conn io.ReadWriter, command string) (string, error) {
	const sizeLen = unix.SizeofLong
	size := binary.NativeEndian.AppendUint64(nil, uint64(len(command)+1))
	if sizeLen == 4 {
		size = binary.NativeEndian.AppendUint32(nil, uint32(len(command)+1))
	}
	if _, err := fmt.Fprintf(conn, "%s%s\x00", size, command); err != nil {
		return "", err
	}
	if _, err := io.ReadFull(conn, size); err != nil {
		return "", err
	}
	n := uint64(binary.NativeEndian.Uint32(size))
	if sizeLen == 8 {
		n = binary.NativeEndian.Uint64(size)
	}
	if n > maxAnswer {
		return "", fmt.Errorf("an answer of %d bytes is past the limit", n)
	}
	answer := make([]byte, n)
	_, err := io.ReadFull(conn, answer)
	return strings.Trim(string(answer), "\x00\n"), err
}

// table returns one field for each path or map, by the first field. The fields are multipathd's wildcards.
func (d Daemon) table(ctx context.Context, what, key, value string) (map[string]string, error) {
	answer, err := d.ask(ctx, fmt.Sprintf("show %s raw format %s|%s", what, key, value))
	rows := make(map[string]string)
	for line := range strings.Lines(answer) {
		name, field, _ := strings.Cut(line, "|")
		rows[strings.TrimSpace(name)] = strings.TrimSpace(field)
	}
	return rows, err
}
