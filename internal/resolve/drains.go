package resolve

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/flock"
	"github.com/srpinit/srpinit/internal/support/jsonfile"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// Drain is a local port or a target port that an operator has taken out of use.
type Drain struct {
	// Port is as status prints it.
	Port  string    `json:"port"`
	Since time.Time `json:"since"`
	// Paths is the kernel's sessions that the drain has ended. A userspace session keeps its drained paths.
	Paths []DrainedPath `json:"paths"`
	// Ended says that a login has named the port, and that Paths are yet to come back.
	Ended bool `json:"ended,omitempty"`
}

// DrainedPath is a session that a drain has ended.
type DrainedPath struct {
	// Key is the session's, as in up's record.
	Key        string        `json:"key"`
	LocalPort  string        `json:"local_port"`
	TargetPort string        `json:"target_port"`
	IOCGUID    mad.GUID      `json:"ioc_guid,string"`
	IDExt      ioc.Extension `json:"id_ext,string"`
	// WWIDs is those of its disks.
	WWIDs []string `json:"wwids"`
	// Ours says that srpinit made the session. Only then is its initiator extension known.
	Ours bool          `json:"ours"`
	Ext  ioc.Extension `json:"initiator_ext,string"`
	// LoggedOut says that the service's last session has been logged out since. The path then only keeps its ID.
	LoggedOut bool `json:"logged_out,omitempty"`
	// Login is what the backend needs to make the session again.
	Login json.RawMessage `json:"login,omitempty"`
}

// Covers reports whether d keeps a path out of use. The ports are as status prints them.
func (d Drain) Covers(localPort, targetPort string) bool {
	return !d.Ended && d.Port != "" && (d.Port == localPort || d.Port == targetPort)
}

// Skip returns the report of a path that d keeps out of use.
func (d Drain) Skip(localPort, targetPort string) error {
	err := fmt.Errorf("the path to %s from %s is drained, and stays so until `srpinit login %s`",
		targetPort, localPort, d.Port)
	return errcode.Skipped(errcode.Drained, err)
}

// DrainTable is all drains, the oldest first. It includes those that have ended but still have paths.
type DrainTable []Drain

// Covers returns the oldest drain that keeps a path out of use.
func (t DrainTable) Covers(localPort, targetPort string) (Drain, bool) {
	i := slices.IndexFunc(t, func(d Drain) bool { return d.Covers(localPort, targetPort) })
	if i < 0 {
		return Drain{}, false
	}
	return t[i], true
}

// Paths returns the sessions that drains have ended, and that have not come back.
func (t DrainTable) Paths() (paths []DrainedPath) {
	for _, d := range t {
		paths = append(paths, d.Paths...)
	}
	return paths
}

// Drains is the directory that has the table of drains. The empty one has no drain.
type Drains string

// DrainsIn returns the drains of a run directory.
func DrainsIn(runDir string) Drains {
	if runDir == "" {
		return ""
	}
	return Drains(filepath.Join(runDir, "drained"))
}

const drainsVersion = 1

// drainsFile is the table as it is stored. Later releases must read it.
type drainsFile struct {
	Version int        `json:"version"`
	Drains  DrainTable `json:"drains"`
}

func (d Drains) file() string { return filepath.Join(string(d), "ports.json") }

// Read returns the table. It needs no lock and no root.
func (d Drains) Read() (DrainTable, error) {
	if d == "" {
		return nil, nil
	}
	b, err := os.ReadFile(d.file())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("read the drained ports: %w", err)
	}
	var stored drainsFile
	err = json.Unmarshal(b, &stored)
	if err == nil && stored.Version != drainsVersion {
		err = fmt.Errorf("it has version %d, which a later srpinit wrote", stored.Version)
	}
	if err != nil {
		err = fmt.Errorf("read the drained ports in %s: %w", d.file(), err)
		return nil, errcode.Wrap(errcode.Failed, err, "Removing that file ends every drain.")
	}
	return stored.Drains, nil
}

// List returns the drains in force, the oldest first, without the paths that are logged out.
// A table that cannot be read has none.
func (d Drains) List() []Drain {
	table, _ := d.Read() // the planner and every change of the table report that
	for i, drain := range table {
		table[i].Paths = slices.DeleteFunc(drain.Paths, func(p DrainedPath) bool { return p.LoggedOut })
	}
	return slices.DeleteFunc(table, func(drain Drain) bool { return drain.Ended })
}

// Covers returns the drain that keeps a path out of use. The ports are as status prints them.
func (d Drains) Covers(localPort, targetPort string) (Drain, bool) {
	return DrainTable(d.List()).Covers(localPort, targetPort)
}

// Lock waits until no other process changes the drains.
func (d Drains) Lock(ctx context.Context) (unlock func(), err error) {
	if d == "" {
		return nil, errors.New("there is no run directory for the drained ports")
	}
	unlock, err = flock.Lock(ctx, filepath.Join(string(d), "lock"), flock.Exclusive)
	if err != nil && ctx.Err() != nil {
		return nil, fmt.Errorf("wait for another drain: %w", err)
	}
	return unlock, errcode.NeedsRoot(err)
}

// Write replaces the table in one step, without the drains that are over. The caller holds the lock.
func (d Drains) Write(table DrainTable) error {
	table = filter(table, func(drain Drain) bool { return !drain.Ended || len(drain.Paths) > 0 })
	if err := jsonfile.Write(d.file(), &drainsFile{Version: drainsVersion, Drains: table}); err != nil {
		return fmt.Errorf("record the drained ports: %w", err)
	}
	return nil
}
