package ibsrp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/jsonfile"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

const recordVersion = 1

// record marks a session as ours, and holds what sysfs does not show of it.
// Later releases must read it: docs/kernel.md describes the format.
type record struct {
	Version   int            `json:"version"`
	Dest      netip.AddrPort `json:"dest"`
	Ext       ioc.Extension  `json:"initiator_ext,string"`
	Initiator string         `json:"initiator_id"`
	Target    string         `json:"target_id"`
	ReadOnly  bool           `json:"read_only,omitempty"`
	LUNs      []uint64       `json:"luns,omitempty"`
	Timers    config.Timers  `json:"timers"`

	// LID is the target's at the login, and Discovered says that it answered device management.
	LID        mad.LID `json:"lid,omitempty"`
	Discovered bool    `json:"discovered,omitempty"`
	// Pinged says that the target of an iWARP session answered a ping.
	Pinged bool `json:"pinged,omitempty"`
	// Source is the stated local address of an RDMA-CM session.
	Source netip.Addr `json:"src,omitzero"`
	// MessageSize is the max_it_iu_size that the kernel was given.
	MessageSize int `json:"message_size,omitempty"`
	// Outside is the timers that were stated to the kernel instead of srpinit.
	Outside *config.Timers `json:"outside_timers,omitempty"`
	// Applied is the timers as srpinit last left them. It is nil if that is not known.
	Applied *config.Timers `json:"applied_timers,omitempty"`
	// Hastened is the count of failed reconnects at which srpinit last scheduled one.
	Hastened uint64 `json:"hastened,omitempty"`
	// Disks has what each LUN has been, as the kernel forgets that when it reads the LUN again.
	Disks map[uint64]knownDisk `json:"disks,omitempty"`
	// Timeouts has the command timeout of each LUN as it was before srpinit raised it, in seconds.
	Timeouts map[uint64]int `json:"command_timeouts,omitempty"`
	// Options is the decimal keys of the login, with which the end of a drain repeats it.
	Options map[string]int `json:"options,omitempty"`
}

func (d Driver) runDir() string { return filepath.Join(d.Root, "run/srpinit/kernel") }

// recordPath returns the file of a session's record.
// The name has the inode in it, so that a record never passes to a later host of the same name.
func (d Driver) recordPath(s Session) string {
	return filepath.Join(d.runDir(), fmt.Sprintf("%s.%d.json", s.Name, s.inode))
}

// HasRecords reports whether any session may be ours.
func (d Driver) HasRecords() bool { return len(sysfs.At(d.runDir()).List("", "host*.json")) > 0 }

// load reads the record of s. It returns nil if there is none.
func (d Driver) load(s Session) (*record, error) {
	path := d.recordPath(s)
	b, err := os.ReadFile(path)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var r record
	switch err := json.Unmarshal(b, &r); {
	case err != nil:
		return nil, fmt.Errorf("%s: %w", path, err)
	case r.Version != recordVersion:
		return nil, fmt.Errorf("%s has version %d, which a later srpinit wrote", path, r.Version)
	}
	return &r, nil
}

// recordsLock guards every change of a record, and of the timers that it describes.
const recordsLock = "timers"

// save replaces the record in one step. The caller holds recordsLock.
func (d Driver) save(s Session) error {
	if err := jsonfile.Write(d.recordPath(s), s.record); err != nil {
		return fmt.Errorf("%s is logged in, but its record cannot be changed: %w", s.Name, err)
	}
	return nil
}

// update changes the record of a session of ours, both in its file and in s.
func (d Driver) update(ctx context.Context, s Session, change func(*record)) error {
	lock, err := d.lock(ctx, recordsLock)
	if err != nil {
		return err
	}
	defer lock.Close()
	stored, err := d.load(s)
	if err != nil {
		return err
	}
	if stored == nil {
		return fmt.Errorf("%s has been logged out", s.Name)
	}
	*s.record = *stored
	change(s.record)
	return d.save(s)
}
