package ibsrp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// Question is the commands that [Driver.Examine] has sent to a disk, in whichever process.
// The session's lock for commands has the last one as its content.
type Question struct {
	LUN uint64
	// Sent is in nanoseconds since 1970.
	Sent int64
}

// Time returns when the commands were sent.
func (q Question) Time() time.Time { return time.Unix(0, q.Sent) }

func commandsLock(s Session) string { return s.Name + ".commands" }

func (e examination) noteQuestion(disk Disk) error {
	q := Question{LUN: disk.Number, Sent: time.Now().UnixNano()}
	if err := binary.Write(io.NewOffsetWriter(e.lock, 0), binary.BigEndian, q); err != nil {
		return fmt.Errorf("note the commands for %s: %w", disk.Device, err)
	}
	return nil
}

// OpenQuestion returns the question that the target has yet to answer on a session, if there is one.
func (d Driver) OpenQuestion(s Session) (q Question, open bool) {
	lock, err := os.Open(filepath.Join(d.runDir(), commandsLock(s)+".lock"))
	if err != nil {
		return q, false
	}
	defer lock.Close()
	err = unix.Flock(int(lock.Fd()), unix.LOCK_SH|unix.LOCK_NB)
	if !errors.Is(err, unix.EWOULDBLOCK) {
		return q, false
	}
	err = binary.Read(lock, binary.BigEndian, &q)
	return q, err == nil
}
