package config

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

// Mount is one of a file's mounts.
type Mount struct {
	Source Source
	// Path is absolute and clean.
	Path string
	// Type is empty if the disk is to tell. Options is as in fstab.
	Type, Options string
	// Optional says that the machine is up without it.
	Optional bool
	// LUKS is nil unless the file system lies in containers that srpinit is to open.
	LUKS *LUKS `json:",omitzero"`
	// Fsck says that the file system is checked before it is mounted.
	Fsck bool `json:",omitzero"`
}

func plainText(s string) error {
	if strings.ContainsFunc(s, unicode.IsControl) {
		return fmt.Errorf("%.64q has a control character", s)
	}
	return nil
}

func (f *file) addMount(v value) error {
	var m Mount
	var options mountOptions
	var keyFile string
	err := v.fields(map[string]reader{
		"source":   text(func(s string) error { return f.setSource(&m.Source, s) }),
		"path":     text(m.setPath),
		"type":     text(m.setType),
		"options":  list(text(options.add)),
		"optional": scalar(into(&m.Optional, parseBool)),
		"fsck":     scalar(into(&m.Fsck, parseBool)),
		"key_file": keyFileInto(&keyFile),
		"luks":     list(func(item value) error { return f.addContainer(&m, item) }),
	})
	switch {
	case err != nil:
		return err
	case m.Source == Source{}:
		return v.fail(errors.New("source is missing"))
	case m.Path == "":
		return v.fail(errors.New("path is missing"))
	case slices.ContainsFunc(f.mounts, func(other Mount) bool { return other.Path == m.Path }):
		return v.fail(fmt.Errorf("another mount has the path %s", m.Path))
	case len(f.mounts) == maxEntries:
		return v.fail(errTooMany)
	}
	if err := m.completeContainers(keyFile); err != nil {
		return v.fail(err)
	}
	m.Options = options.String()
	m.Optional = m.Optional || slices.Contains(strings.Split(m.Options, ","), "nofail")
	f.mounts = append(f.mounts, m)
	return nil
}

func (f *file) setSource(s *Source, text string) (err error) {
	*s, err = parseSource(text)
	if err != nil || s.Kind != "" {
		return err
	}
	e, found := findEntry(f.targets, s.Value)
	switch {
	case !found:
		return fmt.Errorf("no target has the name %.64q", s.Value)
	case e.Frontend == "socket":
		return fmt.Errorf("%s has the socket frontend, which makes no block devices", e.Name)
	case len(e.LUNs) > 0 && !slices.Contains(e.LUNs, s.LUN):
		return fmt.Errorf("the luns of %s leave LUN %d out", e.Name, s.LUN)
	}
	s.Value = e.Name
	return nil
}

func (m *Mount) setPath(path string) error {
	const pathMax = 4095
	m.Path = filepath.Clean(path)
	if !filepath.IsAbs(path) || len(path) > pathMax {
		return fmt.Errorf("%.64q is not an absolute path", path)
	}
	return plainText(path)
}

var typeName = lazyregexp.New(`^\w{0,32}$`)

func (m *Mount) setType(name string) error {
	m.Type = strings.ToLower(name)
	if m.Type == "auto" {
		m.Type = ""
	} else if !typeName.MatchString(name) {
		return fmt.Errorf("%.64q is not the name of a file system", name)
	}
	return nil
}

// mountOptions joins mount options with commas.
type mountOptions struct{ strings.Builder }

// add appends the items of a comma-separated list.
func (o *mountOptions) add(options string) error {
	const page = 4095
	for option := range strings.SplitSeq(options, ",") {
		option = strings.TrimSpace(option)
		if option == "noauto" {
			return errors.New("noauto is not supported, as up mounts every mount in the file; leave the mount out, " +
				"or make it optional")
		}
		if option != "" {
			if o.Len() > 0 {
				o.WriteByte(',')
			}
			o.WriteString(option)
		}
		if o.Len() > page {
			return fmt.Errorf("the limit is %d bytes", page)
		}
	}
	return plainText(options)
}
