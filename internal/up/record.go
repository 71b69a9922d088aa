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
	"slices"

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
	// Targets is the file's, as they were last applied. The first release did not write it.
	Targets []*targetRecord `json:"targets,omitempty"`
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
	// Optional is what the file said of the mount when it was last applied.
	Optional bool `json:"optional,omitempty"`
	// LUKS has the sources of its containers, and Opened their device-mapper UUIDs. Blanks part them.
	LUKS   string `json:"luks,omitempty"`
	Opened string `json:"opened,omitempty"`
}

// sameAs reports whether two files have mounted the same thing in the same way.
func (r mountRecord) sameAs(other mountRecord) bool {
	other.Optional = r.Optional
	return r == other
}

func (r mountRecord) isOf(m config.Mount) bool {
	return r.Source == m.Source.String() && r.Type == m.Type && r.Options == m.Options && r.LUKS == containersOf(m)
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
func (rc *Reconciler) otherRecords() []*record {
	return slices.DeleteFunc(recordsIn(rc.RunDir), func(r *record) bool {
		return r.File == rc.Desired.Name || !filepath.IsAbs(r.File)
	})
}

// recordsIn returns those that can be read.
func recordsIn(runDir string) (records []*record) {
	if runDir == "" {
		return nil
	}
	dir := filepath.Join(runDir, "up")
	for _, name := range sysfs.At(dir).List("", "file-*.json") {
		r, err := loadRecord(filepath.Join(dir, name), "")
		if err == nil {
			records = append(records, r)
		}
	}
	return records
}

func (rc *Reconciler) readRecord() (*record, error) {
	if rc.RunDir == "" {
		return newRecord(rc.Desired.Name), nil
	}
	return loadRecord(rc.recordFile(), rc.Desired.Name)
}

func newRecord(file string) *record {
	return &record{
		Version: recordVersion, File: file,
		Sessions: make(map[string]sessionRecord), Mounts: make(map[string]mountRecord),
	}
}

func loadRecord(path, file string) (*record, error) {
	r := newRecord(file)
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
	r.Targets = slices.DeleteFunc(r.Targets, func(t *targetRecord) bool { return t == nil })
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
		before, _ := json.Marshal(s.record) // it has only plain values
		f(s)
		if after, _ := json.Marshal(s.record); bytes.Equal(before, after) {
			return nil
		}
		return jsonfile.Write(rc.recordFile(), s.record)
	})
}
