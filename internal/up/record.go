package up

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/linux/flock"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/jsonfile"
)

const recordVersion = 1

// record is what a file has brought up. Later releases must read it: docs/up.md describes the format.
type record struct {
	Version int    `json:"version"`
	File    string `json:"file"`
	// Digest is that of the configuration that an up or a daemon has last begun with.
	Digest   string                   `json:"digest"`
	Sessions map[string]sessionRecord `json:"sessions"`
	Mounts   map[string]mountRecord   `json:"mounts"`
	// Scanning says that logins by the rules may be under way, whose sessions are not in Sessions yet.
	Scanning bool `json:"scanning,omitempty"`
}

type sessionRecord struct {
	// Addresses is those that led to it, which are none after a scan.
	Addresses []string `json:"addresses"`
	// Identity is what the tunables said of the initiator ID, or empty if that is not known.
	Identity string `json:"identity"`
	// Rules is the rules file that let a scan log in, unless the config file names that.
	Rules string `json:"rules,omitempty"`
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

func (rc *Reconciler) recordFile() string { return filepath.Join(rc.RunDir, "up", rc.id()+".json") }

// HasRecord reports whether the file has been brought up since the machine started.
func (rc *Reconciler) HasRecord() bool { return rc.RunDir != "" && sysfs.At(rc.recordFile()).Has("") }

// digest covers all that decides what is brought up.
func (rc *Reconciler) digest() string {
	parts := []any{rc.Desired.Targets, rc.Desired.Mounts, rc.Desired.Rules, rc.identity()}
	// So that a released file keeps its digest.
	if mode := rc.Config.Multipath; mode != "" && mode != config.MultipathAuto {
		parts = append(parts, mode)
	}
	b, _ := json.Marshal(parts) // they are plain values
	return fmt.Sprintf("%.8x", sha256.Sum256(b))
}

// otherRecords returns those of the other config files. That of a boot is left out, as no down ever follows it.
func (rc *Reconciler) otherRecords() (others []*record) {
	dir := filepath.Dir(rc.recordFile())
	for _, name := range sysfs.At(dir).List("", "file-*.json") {
		r, err := loadRecord(filepath.Join(dir, name), "")
		if err == nil && r.File != rc.Desired.Name && filepath.IsAbs(r.File) {
			others = append(others, r)
		}
	}
	return others
}

func (rc *Reconciler) readRecord() (*record, error) {
	return loadRecord(rc.recordFile(), rc.Desired.Name)
}

func loadRecord(path, file string) (*record, error) {
	r := &record{Version: recordVersion, File: file}
	b, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	} else if err == nil {
		err = json.Unmarshal(b, r)
	}
	if err == nil && r.Version != recordVersion {
		err = fmt.Errorf("it has version %d, which a later srpinit wrote", r.Version)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if r.Sessions == nil {
		r.Sessions = make(map[string]sessionRecord)
	}
	if r.Mounts == nil {
		r.Mounts = make(map[string]mountRecord)
	}
	return r, nil
}

// change runs f on a fresh survey, while no other process mounts or unmounts for any file, and stores its record.
func (rc *Reconciler) change(ctx context.Context, f func(*survey)) error {
	unlock, err := rc.lock(ctx, "mounts", flock.Exclusive)
	if err != nil {
		return err
	}
	defer unlock()
	return rc.look(ctx, func(s *survey) error {
		before, _ := json.Marshal(s.record) // it has only strings
		f(s)
		if after, _ := json.Marshal(s.record); bytes.Equal(before, after) {
			return nil
		}
		return jsonfile.Write(rc.recordFile(), s.record)
	})
}
