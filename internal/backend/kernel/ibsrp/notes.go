package ibsrp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/support/jsonfile"
)

// Notes are the files beside the records, for what outlasts a session or concerns another program's.
// docs/kernel.md describes them.

// adoption is what a config file wants of a session that another program has made.
type adoption struct {
	ReadOnly bool     `json:"read_only,omitempty"`
	LUNs     []uint64 `json:"luns,omitempty"`
}

// retirement is the LUNs of a service that no path is to have.
type retirement struct {
	LUNs []uint64 `json:"luns"`
}

// outageNote is when the daemon first saw a path down, and when it last did.
type outageNote struct {
	Since time.Time `json:"since"`
	Seen  time.Time `json:"seen"`
}

func (d Driver) adoptionPath(s Session) string {
	return filepath.Join(d.runDir(), fmt.Sprintf("%v-%v-%v-%s.adopted", s.IOCGUID, s.IDExt, s.Port, s.Address()))
}

func (d Driver) retirementPath(s Session) string {
	return filepath.Join(d.runDir(), fmt.Sprintf("%v-%v.retired", s.IOCGUID, s.IDExt))
}

func (d Driver) outagePath(s Session) string {
	return filepath.Join(d.runDir(), fmt.Sprintf("%s.%d.down", s.Name, s.inode))
}

// readNote returns nil if there is no note, or none that can be used.
func readNote[T adoption | retirement | outageNote](path string) *T {
	note := new(T)
	b, err := os.ReadFile(path)
	if err != nil || json.Unmarshal(b, note) != nil {
		return nil
	}
	return note
}

func removeNote(path string) error {
	if err := os.Remove(path); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}

// Adopt has the daemon and a rescan look after the LUNs of another program's session. No luns means all.
func (d Driver) Adopt(ctx context.Context, s *Session, luns []uint64, readOnly bool) error {
	if s.adopted != nil && s.adopted.ReadOnly == readOnly && slices.Equal(s.adopted.LUNs, luns) {
		return nil
	}
	s.adopted = &adoption{ReadOnly: readOnly, LUNs: luns}
	lock, err := d.lock(ctx, recordsLock)
	if err != nil {
		return err
	}
	defer lock.Close()
	return jsonfile.Write(d.adoptionPath(*s), s.adopted)
}

// Disown undoes [Driver.Adopt].
func (d Driver) Disown(s Session) error { return removeNote(d.adoptionPath(s)) }

// Retired returns the LUNs that have been retired from the service of s.
func (d Driver) Retired(s Session) []uint64 {
	if note := readNote[retirement](d.retirementPath(s)); note != nil {
		return note.LUNs
	}
	return nil
}

// SetRetired adds luns to the retired ones of the service of s, or takes them out.
func (d Driver) SetRetired(ctx context.Context, s Session, luns []uint64, retired bool) error {
	lock, err := d.lock(ctx, recordsLock)
	if err != nil {
		return err
	}
	defer lock.Close()
	all := slices.DeleteFunc(d.Retired(s), func(n uint64) bool { return slices.Contains(luns, n) })
	if retired {
		all = append(all, luns...)
	}
	if len(all) == 0 {
		return removeNote(d.retirementPath(s))
	}
	slices.Sort(all)
	return jsonfile.Write(d.retirementPath(s), &retirement{LUNs: slices.Compact(all)})
}

// outageNoteLife is our choice: an older note is that of a daemon that has died, and the path may have worked since.
const outageNoteLife = 2 * time.Minute

// NoteDown tells other processes since when a path has been down. It must be repeated every minute.
// A zero time takes it back.
func (d Driver) NoteDown(s Session, since time.Time) error {
	if since.IsZero() {
		return removeNote(d.outagePath(s))
	}
	return jsonfile.Write(d.outagePath(s), &outageNote{Since: since, Seen: time.Now()})
}

// NotedDown returns the time of [Driver.NoteDown], or zero.
func (d Driver) NotedDown(s Session) time.Time {
	note := readNote[outageNote](d.outagePath(s))
	if note == nil || time.Since(note.Seen) > outageNoteLife {
		return time.Time{}
	}
	return note.Since
}

// Forget removes the notes of a session that has been logged out. The retired LUNs go with the service's last session.
func (d Driver) Forget(s Session) error {
	d.removeOldRecords()
	err := errors.Join(d.Disown(s), d.NoteDown(s, time.Time{}))
	if len(d.Retired(s))+len(d.Removed(s)) == 0 || slices.ContainsFunc(d.SessionsInSysfs(), s.SameService) {
		return err
	}
	return errors.Join(err, removeNote(d.retirementPath(s)), removeNote(d.removalPath(s)))
}
