package ibsrp

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/jsonfile"
	"github.com/srpinit/srpinit/internal/sysfs"
	"github.com/srpinit/srpinit/ioc"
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
}

func (d Driver) runDir() string { return filepath.Join(d.Root, "run/srpinit/kernel") }

// recordPath has the inode in it, so that a record never passes to a later host of the same name.
func (d Driver) recordPath(s Session) string {
	return filepath.Join(d.runDir(), fmt.Sprintf("%s.%d.json", s.Name, s.inode))
}

// load returns nil if s has no record.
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

// save replaces the record in one step.
func (d Driver) save(s Session) error {
	s.record.Version = recordVersion
	path := d.recordPath(s)
	for _, name := range sysfs.At(d.runDir()).List("", s.Name+".*.json") {
		if name != filepath.Base(path) { // of a host that another program has removed
			_ = os.Remove(filepath.Join(d.runDir(), name))
		}
	}
	if err := jsonfile.Write(path, s.record); err != nil {
		return fmt.Errorf("%s is logged in, but could not be recorded: %w", s.Name, err)
	}
	return nil
}
