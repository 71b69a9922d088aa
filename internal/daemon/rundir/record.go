package rundir

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/daemon/convert"
	"github.com/srpinit/srpinit/internal/daemon/driver"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/jsonfile"
)

// RecordFile returns the path of a session's record.
func (d Dir) RecordFile(name string) string { return filepath.Join(d.Sessions(), name+".json") }

// HasRecord reports whether a session's name is taken by a record, even one that cannot be read.
func (d Dir) HasRecord(name string) bool { return sysfs.At(d.RecordFile(name)).Has("") }

// HasSessions reports whether there are any sessions that a daemon runs, or should.
func (d Dir) HasSessions() bool { return d != "" && len(sysfs.At(d.Sessions()).List("", "*.json")) > 0 }

// Records returns the records that can be read, and an error about the others.
func (d Dir) Records() ([]*api.Record, error) {
	var records []*api.Record
	var errs []error
	dir := sysfs.At(d.Sessions())
	for _, name := range dir.List("", "*.json") {
		r, err := readRecord(filepath.Join(dir.Path, name))
		switch {
		case err == nil:
			records = append(records, r)
		case !errors.Is(err, fs.ErrNotExist): // otherwise it has just been logged out
			errs = append(errs, err)
		}
	}
	return records, errors.Join(dir.Err, errors.Join(errs...))
}

// NeedsVerbs reports whether a daemon without verbs would leave a session's I/O waiting.
func (d Dir) NeedsVerbs() bool {
	if d == "" {
		return false
	}
	records, _ := d.Records() // no daemon can run the others
	return slices.ContainsFunc(records, func(r *api.Record) bool { return r.Version == api.VerbsRecordVersion })
}

// Record returns the record of one session.
func (d Dir) Record(name string) (*api.Record, error) { return readRecord(d.RecordFile(name)) }

func readRecord(file string) (*api.Record, error) {
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	r := new(api.Record)
	if err := json.Unmarshal(text, r); err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	if err := validate(r); err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	return r, nil
}

func validate(r *api.Record) error {
	if r.Version != api.RecordVersion && r.Version != api.VerbsRecordVersion {
		return fmt.Errorf("it has version %d, which a later srpinit wrote", r.Version)
	}
	if r.Nexus == nil || r.Nexus.Active < 0 || r.Nexus.Active >= len(r.Nexus.Paths) {
		return errors.New("it has no active path")
	}
	for _, d := range r.Disks {
		if d.BlockSize < 512 || d.MaxTransfer < d.BlockSize || d.Size < int64(d.BlockSize) {
			return errors.New("a disk has no size")
		}
	}
	return nil
}

// Save writes a record. If that fails, the file is as it was.
func (d Dir) Save(r *api.Record) error {
	if err := jsonfile.Write(d.RecordFile(r.Name), r); err != nil {
		return d.ExplainFull(fmt.Errorf("record the session: %w", err))
	}
	return nil
}

// Remove removes a record, and any marks that a daemon has left on its disks.
func (d Dir) Remove(r *api.Record) error {
	_, marksErr := d.TakeClean(r)
	err := os.Remove(d.RecordFile(r.Name))
	if errors.Is(err, fs.ErrNotExist) {
		return marksErr
	}
	return errors.Join(marksErr, err)
}

// cleanMark returns the path of an empty file, which says that a stopped daemon has left no write in doubt on a disk.
// It is no part of the record, because a full directory must not keep a successor from removing it.
func (d Dir) cleanMark(r *api.Record, lun uint64) string {
	return filepath.Join(d.Sessions(), fmt.Sprintf("%s.%s.%d.clean", r.Name, r.Token, lun))
}

// MarkClean tells the next daemon that a disk has no write in doubt.
func (d Dir) MarkClean(r *api.Record, lun uint64) error {
	return os.WriteFile(d.cleanMark(r, lun), nil, 0o600)
}

// TakeClean returns the LUNs on which the predecessor has left no write in doubt. It removes
// their marks, so that if this process is killed, its own successor does not believe them.
func (d Dir) TakeClean(r *api.Record) ([]uint64, error) {
	var luns []uint64
	for _, disk := range r.Disks {
		err := os.Remove(d.cleanMark(r, disk.Number))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		if err == nil || r.ReadOnly {
			luns = append(luns, disk.Number)
		}
	}
	return luns, nil
}

// Describe returns a recorded session as status shows it while no daemon runs it.
func Describe(r *api.Record, reason string) backend.Attachment {
	nexus := convert.DecodeNexus(r.Nexus)
	a := nexus.Attachment()
	a.Frontend, a.Socket, a.Name = backend.Frontend(r.Frontend), r.Socket, r.Name
	a.State, a.Reason = backend.Stopped, reason
	for _, d := range r.Disks {
		var disk backend.Disk
		disk.Info, disk.OtherWWID = convert.RecordedDisk(r, d)
		disk.ReadOnly = d.ReadOnly || r.ReadOnly
		if a.Frontend == backend.Ublk || a.Frontend == backend.NBD {
			disk.Device = driver.Find(r, d.Number)
		} else {
			disk.Export = nexus.ExportNames(d.Number)[0]
		}
		a.Disks = append(a.Disks, disk)
	}
	return a
}
