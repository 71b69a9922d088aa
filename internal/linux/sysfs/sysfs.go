// Package sysfs reads and writes the attributes of one sysfs directory.
package sysfs

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Dir is a directory. Its readers return zero on failure, and leave the first error in Err.
type Dir struct {
	Path string
	Err  error
}

// At returns the directory at a path.
func At(elements ...string) *Dir { return &Dir{Path: filepath.Join(elements...)} }

// Has reports whether name exists.
func (d *Dir) Has(name string) bool {
	_, err := os.Stat(filepath.Join(d.Path, name))
	return err == nil
}

// List returns the names in a directory that match a pattern, with host9 before host10. A missing directory is empty.
func (d *Dir) List(directory, pattern string) (names []string) {
	entries, err := os.ReadDir(filepath.Join(d.Path, directory))
	if !errors.Is(err, os.ErrNotExist) {
		d.Err = cmp.Or(d.Err, err)
	}
	for _, e := range entries {
		if ok, _ := filepath.Match(pattern, e.Name()); ok {
			names = append(names, e.Name())
		}
	}
	slices.SortStableFunc(names, func(a, b string) int { return len(a) - len(b) })
	return names
}

// Text returns an attribute without the blanks around it.
func (d *Dir) Text(name string) string {
	b, err := readFile(filepath.Join(d.Path, name))
	d.Err = cmp.Or(d.Err, err)
	return strings.TrimSpace(string(b))
}

// readFile is [os.ReadFile] without an [os.File], which costs more than most attributes do.
// Go's poller would also take in each of them, and wake a thread for it.
func readFile(path string) ([]byte, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	for errors.Is(err, unix.EINTR) {
		fd, err = unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	}
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	defer unix.Close(fd)
	const usual = 512
	text := make([]byte, 0, usual)
	for {
		text = slices.Grow(text, 1)
		n, err := unix.Read(fd, text[len(text):cap(text)])
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return text, &os.PathError{Op: "read", Path: path, Err: err}
		case n == 0:
			return text, nil
		default:
			text = text[:len(text)+n]
		}
	}
}

// Number returns an attribute such as 12, 0xc or "4: ACTIVE".
func (d *Dir) Number(name string) uint64 {
	return Parse(d, name, func(s string) (uint64, error) {
		s, _, _ = strings.Cut(s, ":")
		return strconv.ParseUint(s, 0, 64)
	})
}

// Parse returns an attribute as parse reads it.
func Parse[T any](d *Dir, name string, parse func(string) (T, error)) T {
	value, err := parse(d.Text(name))
	if err != nil && d.Err == nil {
		d.Err = fmt.Errorf("%s: %w", filepath.Join(d.Path, name), err)
	}
	return value
}

// Event returns a variable of a device's uevent attribute, or nothing.
func Event(d *Dir, key string) string {
	for line := range strings.Lines(d.Text("uevent")) {
		if value, ok := strings.CutPrefix(line, key+"="); ok {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// Write stores value in one write. The attribute must exist.
func (d *Dir) Write(name, value string) error {
	f, err := os.OpenFile(filepath.Join(d.Path, name), os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(value)
	return errors.Join(err, f.Close())
}
