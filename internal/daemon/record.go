package daemon

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/frontend/nbd/device"
	"github.com/srpinit/srpinit/internal/frontend/ublk"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/jsonfile"
	"github.com/srpinit/srpinit/session"
)

const recordVersion = 1

// record is what a successor needs to take a session over. Later releases must read it: docs/service.md describes the format.
type record struct {
	Version int    `json:"version"`
	Path    string `json:"path"`
	// Token tells its devices from those of every other session, in any directory and at any time.
	Token    string          `json:"token"`
	Frontend attach.Frontend `json:"frontend"`
	Socket   string          `json:"socket"`
	ReadOnly bool            `json:"read_only"`
	Settings []string        `json:"settings"`
	Service  *attach.Service `json:"service"`
	Disks    []diskRecord    `json:"disks"`
}

// diskRecord converts to [session.Info].
type diskRecord struct {
	Number      uint64 `json:"lun"`
	WWID        string `json:"wwid"`
	Vendor      string `json:"vendor"`
	Product     string `json:"product"`
	Size        int64  `json:"size"`
	BlockSize   int    `json:"block_size"`
	MaxTransfer int    `json:"max_transfer"`
	ReadOnly    bool   `json:"read_only"`
	Discard     bool   `json:"discard"`
}

func (r *record) backend(info session.Info) string {
	return fmt.Sprintf("srpinit/%s/%s/%d", r.Path, r.Token, info.Number)
}

// attachment describes a session that no service runs.
func (r *record) attachment() attach.Attachment {
	a := r.Service.Attachment()
	a.Frontend, a.Socket, a.Path, a.State = r.Frontend, r.Socket, r.Path, attach.Stopped
	a.Reason = "the service is not running; `srpinit daemon`, login, rescan or logout starts it"
	for _, d := range r.Disks {
		disk := attach.Disk{Info: session.Info(d)}
		switch disk.ReadOnly = d.ReadOnly || r.ReadOnly; r.Frontend {
		case attach.Ublk:
			disk.Device = ublk.Find(r.backend(disk.Info))
		case attach.NBD:
			disk.Device = cmp.Or(device.Find(r.backend(disk.Info))...)
		default:
			disk.Export = r.Service.ExportNames(d.Number)[0]
		}
		a.Disks = append(a.Disks, disk)
	}
	return a
}

func (r *record) has(lun uint64) bool {
	return slices.ContainsFunc(r.Disks, func(d diskRecord) bool { return d.Number == lun })
}

func (r *record) check() error {
	switch s := r.Service; {
	case r.Version != recordVersion:
		return fmt.Errorf("it has version %d, which a later srpinit wrote", r.Version)
	case s == nil || s.Active < 0 || s.Active >= len(s.Paths):
		return errors.New("it has no active path")
	case slices.ContainsFunc(r.Disks, func(d diskRecord) bool {
		return d.BlockSize < 512 || d.MaxTransfer < d.BlockSize || d.Size < int64(d.BlockSize)
	}):
		return errors.New("a disk has no size")
	}
	return nil
}

func (d Dir) recordFile(path string) string { return filepath.Join(d.sessions(), path+".json") }

// load returns the records that can be read, and an error about the others.
func (d Dir) load() (records []*record, err error) {
	dir := sysfs.At(d.sessions())
	for _, name := range dir.List("", "*.json") {
		file := filepath.Join(dir.Path, name)
		r, failure := readRecord(file)
		if failure == nil {
			records = append(records, r)
		} else if !errors.Is(failure, fs.ErrNotExist) {
			err = errors.Join(err, fmt.Errorf("%s: %w", file, failure))
		}
	}
	return records, errors.Join(dir.Err, err)
}

func readRecord(file string) (*record, error) {
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	r := new(record)
	if err := json.Unmarshal(text, r); err != nil {
		return nil, err
	}
	return r, r.check()
}

func (d Dir) save(r *record) error {
	if err := jsonfile.Write(d.recordFile(r.Path), r); err != nil {
		return d.explainFull(fmt.Errorf("record the session: %w", err))
	}
	return nil
}

// remove removes a record, and any marks that a daemon has left on its disks.
func (d Dir) remove(r *record) error {
	_, marksErr := d.takeClean(r)
	err := os.Remove(d.recordFile(r.Path))
	if errors.Is(err, fs.ErrNotExist) {
		return marksErr
	}
	return errors.Join(marksErr, err)
}

// HasSessions reports whether there are any that a service keeps, or should.
func (d Dir) HasSessions() bool { return d != "" && len(sysfs.At(d.sessions()).List("", "*.json")) > 0 }
