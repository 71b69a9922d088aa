package resolve

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// Suppressed is a directory with a file for each session that an operator has logged out, so that a daemon does not
// log in again. Nothing is suppressed unless the directory exists.
type Suppressed string

// Has reports whether a key is suppressed.
func (s Suppressed) Has(key string) bool { return s != "" && sysfs.At(string(s)).Has(key) }

// Keys returns all that is suppressed.
func (s Suppressed) Keys() []string { return sysfs.At(string(s)).List("", "*") }

// Set suppresses a key, or releases it.
func (s Suppressed) Set(key string, suppressed bool) (err error) {
	if s == "" {
		return nil
	}
	path := filepath.Join(string(s), key)
	if suppressed {
		err = os.WriteFile(path, nil, 0o644)
	} else {
		err = os.Remove(path)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// Check returns a skip that names what, if key is suppressed.
func (s Suppressed) Check(key string, what fmt.Stringer) error {
	if !s.Has(key) {
		return nil
	}
	err := fmt.Errorf("%v: it was logged out by hand, and stays so until `srpinit login` or `srpinit up`", what)
	return errcode.Skipped(errcode.Suppressed, err)
}
