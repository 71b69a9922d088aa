package ibsrp

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Message is a line of the kernel's log.
type Message struct {
	Time time.Time
	Text string
}

// Log implements Kernel. A log that cannot be read is empty.
func (Linux) Log(oldest bool) func() []string {
	read := openLog(oldest, "scsi host", "ib_srp")
	return func() (texts []string) {
		for _, m := range read() {
			texts = append(texts, m.Text)
		}
		return texts
	}
}

// Messages implements Kernel. A log that cannot be read is empty.
func (Linux) Messages() []Message {
	return openLog(true, "scsi host", " error, dev sd", "Attached SCSI", "-fs (", "Aborting journal")()
}

// Follow implements Kernel.
func (Linux) Follow(ctx context.Context, logged chan<- struct{}) {
	log, err := os.Open("/dev/kmsg")
	if err != nil {
		return
	}
	defer log.Close()
	if log.SetReadDeadline(time.Time{}) != nil { // then ctx could not end a read
		return
	}
	stop := context.AfterFunc(ctx, func() { _ = log.SetReadDeadline(time.Now()) })
	defer stop()
	_, _ = log.Seek(0, io.SeekEnd) // at worst there is more to read
	for buf := make([]byte, 8192); ; {
		n, err := log.Read(buf)
		if err != nil && !errors.Is(err, unix.EPIPE) { // that says that some were overwritten
			return
		}
		if bytes.Contains(buf[:n], []byte("ib_srp: ")) && len(logged) == 0 {
			logged <- struct{}{}
		}
	}
}

// openLog returns a function that reads the messages that have any of some parts. It must be called.
func openLog(oldest bool, parts ...string) func() []Message {
	fd, err := unix.Open("/dev/kmsg", unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0) // an os.File would wait for more
	if err != nil {
		return func() []Message { return nil }
	}
	if !oldest {
		_, _ = unix.Seek(fd, 0, io.SeekEnd) // at worst there is more to read
	}
	return func() (messages []Message) {
		defer unix.Close(fd)
		var uptime unix.Timespec
		_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &uptime) // every Linux has it
		boot := time.Now().Add(-time.Duration(uptime.Nano()))
		for buf := make([]byte, 8192); ; {
			n, err := unix.Read(fd, buf)
			if errors.Is(err, unix.EPIPE) { // some were overwritten
				continue
			} else if n <= 0 {
				return messages
			}
			line, _, _ := strings.Cut(string(buf[:n]), "\n")
			header, text, _ := strings.Cut(line, ";")
			if slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(text, part) }) {
				messages = append(messages, Message{Time: boot.Add(uptimeIn(header)), Text: text})
			}
		}
	}
}

// uptimeIn reads a message's header: its level, its number and its microseconds since the boot.
func uptimeIn(header string) time.Duration {
	fields := append(strings.Split(header, ","), "", "")
	microseconds, _ := strconv.ParseInt(fields[2], 10, 64) // the kernel has written it
	return time.Duration(microseconds) * time.Microsecond
}
