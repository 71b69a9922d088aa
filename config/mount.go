package config

import (
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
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
}

// Source names a file system's place on an SRP disk.
type Source struct {
	// Kind is WWID, UUID, LABEL, PARTUUID, PARTLABEL, or in a boot DEVICE or SOLE.
	// If it is empty, Value is a target's name, and LUN counts.
	Kind, Value string
	LUN         uint64
	// Partition is the number of one on the disk that a WWID or a LUN names, or zero.
	Partition int
}

func (s Source) String() (text string) {
	switch s.Kind {
	case "":
		text = fmt.Sprintf("%s/%d", s.Value, s.LUN)
	case "DEVICE":
		text = s.Value
	case "SOLE":
		text = fmt.Sprintf("the one file system on %s/%d", s.Value, s.LUN)
	default:
		text = s.Kind + "=" + s.Value
	}
	if s.Partition != 0 {
		text += fmt.Sprint("-part", s.Partition)
	}
	return text
}

var (
	sourceKinds = []string{"WWID", "UUID", "LABEL", "PARTUUID", "PARTLABEL"}
	// partitioned is udev's notation.
	partitioned = regexp.MustCompile(`(?i)^(.+)-part([1-9]\d{0,2})$`)
	uuid        = regexp.MustCompile(`^[[:xdigit:]][[:xdigit:]-]{7,35}$`)
)

const linkPrefix = "/dev/disk/by-id/srp-"

func parseSource(text string) (s Source, err error) {
	text = strings.Replace(text, linkPrefix, "WWID=", 1)
	kind, value, keyed := strings.Cut(text, "=")
	s.Value = text
	if keyed {
		s.Kind = strings.ToUpper(strings.TrimSpace(kind))
		s.Value = strings.TrimSpace(value)
	}
	if n := len(s.Value); n >= 2 && s.Value[0] == '"' && s.Value[n-1] == '"' { // as blkid prints it
		s.Value = s.Value[1 : n-1]
	}
	if m := partitioned.FindStringSubmatch(s.Value); m != nil && (!keyed || s.Kind == "WWID") {
		s.Value = m[1]
		s.Partition, _ = strconv.Atoi(m[2]) // three digits
	}
	if !keyed {
		var number string
		s.Value, number, _ = strings.Cut(s.Value, "/")
		s.LUN, err = strconv.ParseUint(number, 10, 64)
	}
	switch {
	case err != nil || s.Value == "" || keyed && !slices.Contains(sourceKinds, s.Kind) || len(s.Value) > 256:
		return s, fmt.Errorf("%.64q is not WWID=, UUID=, LABEL=, PARTUUID= or PARTLABEL= with a value, nor TARGET/LUN", text)
	case strings.HasSuffix(s.Kind, "UUID") && !uuid.MatchString(s.Value):
		return s, fmt.Errorf("%.64q is not a UUID as blkid prints it", s.Value)
	}
	return s, plainText(s.Value)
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
	err := v.fields(map[string]reader{
		"source":   text(func(s string) error { return f.setSource(&m, s) }),
		"path":     text(m.setPath),
		"type":     text(m.setType),
		"options":  list(text(options.add)),
		"optional": scalar(into(&m.Optional, parseBool)),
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
	m.Options = options.String()
	m.Optional = m.Optional || slices.Contains(strings.Split(m.Options, ","), "nofail")
	f.mounts = append(f.mounts, m)
	return nil
}

func (f *file) setSource(m *Mount, text string) (err error) {
	m.Source, err = parseSource(text)
	if err != nil || m.Source.Kind != "" {
		return err
	}
	e, found := findEntry(f.targets, m.Source.Value)
	switch {
	case !found:
		return fmt.Errorf("no target has the name %.64q", m.Source.Value)
	case e.Frontend == "socket":
		return fmt.Errorf("%s has the socket frontend, which makes no block devices", e.Name)
	case len(e.LUNs) > 0 && !slices.Contains(e.LUNs, m.Source.LUN):
		return fmt.Errorf("the luns of %s leave LUN %d out", e.Name, m.Source.LUN)
	}
	m.Source.Value = e.Name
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

var typeName = regexp.MustCompile(`^\w{0,32}$`)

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
