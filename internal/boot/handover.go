package boot

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/support/jsonfile"
	"github.com/srpinit/srpinit/internal/up"
)

// Handover is what a [LogIn] has made its plan from, so that the booted system can make the same one.
// That may run a later release.
type Handover struct {
	Cmdline string   `json:"cmdline"`
	Tables  []string `json:"sbft,omitempty"`
	// Set is the tunables from flags.
	Set []string `json:"set,omitempty"`
	// Config and Rules are the paths of the config file and the rules file, or empty.
	Config string `json:"config,omitempty"`
	Rules  string `json:"rules,omitempty"`
}

// HandoverFile returns the path of the handover in a run directory. It also names the root's desired state.
func HandoverFile(runDir string) string { return filepath.Join(runDir, up.RootState) }

// Save stores h with copies of its files, as the initramfs will be deleted.
func (h Handover) Save(runDir string) error {
	if err := os.MkdirAll(runDir, 0o755); err != nil {
		return err
	}
	var err error
	h.Config, err = keepCopy(h.Config, filepath.Join(runDir, "boot-config"))
	if err != nil {
		return err
	}
	h.Rules, err = keepCopy(h.Rules, filepath.Join(runDir, "boot-rules"))
	if err != nil {
		return err
	}
	return jsonfile.Write(HandoverFile(runDir), &h)
}

// keepCopy returns the path of the copy, or "" for no file. It keeps the extension, which gives the syntax.
func keepCopy(file, stem string) (string, error) {
	if file == "" {
		return "", nil
	}
	text, err := os.ReadFile(file)
	if err != nil {
		return "", err
	}
	path := stem + filepath.Ext(file)
	return path, os.WriteFile(path, text, 0o600) //nolint:gosec // root names both files
}

// LoadHandover returns what [Handover.Save] has stored.
func LoadHandover(runDir string) (h Handover, err error) {
	text, err := os.ReadFile(HandoverFile(runDir))
	if errors.Is(err, fs.ErrNotExist) {
		return h, errcode.Wrap(errcode.NotFound, errors.New("no `srpinit boot --login-only` has run since the start"), "")
	}
	if err == nil {
		err = json.Unmarshal(text, &h)
	}
	if err != nil {
		return h, fmt.Errorf("%s: %w", HandoverFile(runDir), err)
	}
	return h, nil
}
