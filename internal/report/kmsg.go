package report

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

var (
	// kmsgRecord is as in the kernel's ABI/testing/dev-kmsg: priority, sequence number, microseconds, more, and text.
	kmsgRecord = lazyregexp.New(`^(\d+),\d+,(\d+)[^;]*;(.*)`)
	// storageLine matches the messages of the layers between an adapter and a file system.
	storageLine = lazyregexp.New(`(?i)srp|scsi|\bsd[ a-z]|\bib_|infiniband|rdma|roce\b|rxe|mlx|hfi1|bnxt|qedr|` +
		`device-mapper|multipath|\bdm-\d|ublk|nbd|I/O error|ext[234]-fs|jbd2|xfs|btrfs|link (is )?(up|down)|Linux version`)
)

// writeKernelLog writes the kernel's lines about storage, and all its errors. Reading takes none from other readers.
func writeKernelLog(ctx context.Context, w io.Writer, device string) error {
	fd, err := unix.Open(device, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0) // an os.File would wait for more
	if errors.Is(err, fs.ErrNotExist) {
		return absentError{fmt.Errorf("there is no %s", device)}
	}
	if err != nil {
		return &os.PathError{Op: "open", Path: device, Err: err}
	}
	defer unix.Close(fd)
	buffer := make([]byte, 8192) // the longest record
	for ctx.Err() == nil {
		n, err := unix.Read(fd, buffer)
		switch {
		case errors.Is(err, unix.EPIPE), errors.Is(err, unix.EINTR): // some were overwritten
			continue
		case errors.Is(err, unix.EAGAIN), n == 0:
			return nil
		case err != nil:
			return &os.PathError{Op: "read", Path: device, Err: err}
		}
		for line := range strings.Lines(string(buffer[:n])) {
			writeKernelLine(w, line)
		}
	}
	return ctx.Err()
}

func writeKernelLine(w io.Writer, record string) {
	const lastError = 3 // KERN_ERR. A program's message has a facility, and so a higher number.
	m := kmsgRecord.FindStringSubmatch(record)
	if m == nil {
		return
	}
	priority, _ := strconv.Atoi(m[1])
	micro, _ := strconv.ParseUint(m[2], 10, 64)
	text := m[3]
	isCmdline := strings.Contains(strings.ToLower(text), "command line") // which may have another program's password
	if !isCmdline && (priority <= lastError || storageLine.MatchString(text)) {
		fmt.Fprintf(w, "[%5d.%06d] %s\n", micro/1e6, micro%1e6, text)
	}
}
