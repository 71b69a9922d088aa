package up

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/flock"
	"github.com/srpinit/srpinit/internal/jsonfile"
)

const recordVersion = 1

// record is what a file has brought up. Later releases must read it: docs/up.md describes the format.
type record struct {
	Version int    `json:"version"`
	File    string `json:"file"`
	// Sessions has the addresses that led to each key, which are none after a scan.
	Sessions map[string][]string    `json:"sessions"`
	Mounts   map[string]mountRecord `json:"mounts"`
}

type mountRecord struct {
	Source  string `json:"source"`
	Type    string `json:"type"`
	Options string `json:"options"`
	Device  string `json:"device"`
	WWID    string `json:"wwid"`
}

func (r mountRecord) isOf(m config.Mount) bool {
	return r.Source == m.Source.String() && r.Type == m.Type && r.Options == m.Options
}

func (m *Machine) recordFile() string { return filepath.Join(m.RunDir, "up", m.id()+".json") }

func (m *Machine) readRecord() (*record, error) {
	r := &record{Version: recordVersion, File: m.File}
	b, err := os.ReadFile(m.recordFile())
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	} else if err == nil {
		err = json.Unmarshal(b, r)
	}
	if err == nil && r.Version != recordVersion {
		err = fmt.Errorf("it has version %d, which a later srpinit wrote", r.Version)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", m.recordFile(), err)
	}
	if r.Sessions == nil {
		r.Sessions = make(map[string][]string)
	}
	if r.Mounts == nil {
		r.Mounts = make(map[string]mountRecord)
	}
	return r, nil
}

// change runs f on a fresh survey, while no other process mounts or unmounts for any file, and stores its record.
func (m *Machine) change(ctx context.Context, f func(*survey)) error {
	unlock, err := m.lock(ctx, "mounts", flock.Exclusive)
	if err != nil {
		return err
	}
	defer unlock()
	return m.look(ctx, func(s *survey) error {
		before, _ := json.Marshal(s.record) // it has only strings
		f(s)
		if after, _ := json.Marshal(s.record); bytes.Equal(before, after) {
			return nil
		}
		return jsonfile.Write(m.recordFile(), s.record)
	})
}
