package reservation

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/srpinit/srpinit/internal/linux/flock"
	"github.com/srpinit/srpinit/internal/support/jsonfile"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Store is the directory in which this host remembers its registrations. They outlive sessions and the daemon.
type Store string

// StoreIn returns the store of a run directory.
func StoreIn(runDir string) Store { return Store(filepath.Join(runDir, "reservations")) }

// state is what this host knows of its registration with one disk. Later releases read it.
type state struct {
	// Units has the [Path.Unit] of each path that the disk has had. They tell it from a clone.
	Units []string `json:"units"`
	// Key is zero if the host has not registered.
	Key scsi.ReservationKey `json:"key,string"`
	// Registered has the IDs of the paths that were last found registered.
	Registered []string `json:"registered"`
	// Nexuses has, by ID, the I_T nexus of each path when it was last found registered, or was to be.
	Nexuses map[string]string `json:"nexuses"`
	// Count is how often READ KEYS listed the key at Generation, when the host was last known not to be fenced.
	// It is zero until the first registration is confirmed.
	Count      int    `json:"count"`
	Generation uint32 `json:"generation"`
	// Doubt is the ID of a path that may have been registered after a fencing.
	Doubt string `json:"doubt,omitempty"`
	// Lost says that the key has been removed. Only an operator can register again.
	Lost bool `json:"lost,omitempty"`
}

func (s *state) registered(p Path) bool { return slices.Contains(s.Registered, p.ID()) }

// hasNexus reports whether a registered path is that I_T nexus.
func (s *state) hasNexus(nexus string) bool {
	return slices.ContainsFunc(s.Registered, func(id string) bool { return s.Nexuses[id] == nexus })
}

func (s *state) setNexus(p located) {
	if s.Nexuses == nil {
		s.Nexuses = make(map[string]string)
	}
	s.Nexuses[p.ID()] = p.nexus
}

// stateFile has the states of all disks with one WWID.
type stateFile struct {
	path   string
	others []state
}

// name returns the start of the names of a disk's files. A WWID may have any characters and length.
func (s Store) name(d Disk) string {
	sum := sha256.Sum256([]byte(d.WWID))
	return filepath.Join(string(s), fmt.Sprintf("%x", sum[:16]))
}

// used reports whether a request may have begun for a disk. One that begins later sees the paths that are up now.
func (s Store) used(d Disk) bool {
	_, err := os.Stat(s.name(d) + ".lock")
	return !errors.Is(err, fs.ErrNotExist)
}

// begin starts an operation that excludes all others on the disk, in any process.
func (s Store) begin(ctx context.Context, d Disk) (o *operation, unlock func(), err error) {
	unlock, err = flock.Lock(ctx, s.name(d)+".lock", flock.Exclusive)
	if err != nil {
		return nil, nil, fmt.Errorf("lock the disk's registration: %w", err)
	}
	o, err = s.look(d)
	if err != nil {
		unlock()
		return nil, nil, err
	}
	return o, unlock, nil
}

// look starts an operation that changes nothing.
func (s Store) look(d Disk) (*operation, error) {
	o := &operation{paths: d.Paths(), file: &stateFile{path: s.name(d) + ".json"}}
	var states []state
	text, err := os.ReadFile(o.file.path)
	if err == nil {
		err = json.Unmarshal(text, &states)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("read the disk's registration from %s: %w", o.file.path, err)
	}
	i := slices.IndexFunc(states, func(s state) bool {
		return slices.ContainsFunc(o.paths, func(p Path) bool { return slices.Contains(s.Units, p.Unit) })
	})
	if i >= 0 {
		o.state = states[i]
		states = slices.Delete(states, i, i+1)
	}
	o.file.others = states
	return o, nil
}

// save stores the state, or removes it if it has no key.
func (o *operation) save() error {
	states := slices.Clone(o.file.others)
	if o.Key != 0 {
		for _, p := range o.paths {
			o.Units = including(o.Units, p.Unit)
		}
		states = append(states, o.state)
	}
	if err := jsonfile.Write(o.file.path, &states); err != nil {
		return fmt.Errorf("store the disk's registration: %w", err)
	}
	return nil
}

func including(set []string, member string) []string {
	if slices.Contains(set, member) {
		return set
	}
	return append(set, member)
}
