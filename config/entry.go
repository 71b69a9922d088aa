package config

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"

	"github.com/srpinit/srpinit/internal/support/hexid"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// Entry is one of a file's targets. The fields after Paths are as the flags of login.
type Entry struct {
	// Name is the first address, unless the file gives one.
	Name string
	// Addresses is as they were written, and Paths as they were parsed.
	Addresses []string
	Paths     []Target

	Frontend string
	// Socket is absolute, or empty.
	Socket   string
	LUNs     []uint64
	IDExt    *ioc.Extension
	PKey     mad.PKey
	Class    ioc.Class
	ReadOnly bool
	// Optional says that the machine is up without it.
	Optional bool
	// MinPaths is how many paths must work. It is zero if the file states none.
	MinPaths int `json:",omitzero"`
	// Join vouches that LUNs with one WWID are one disk, even behind different IOC GUIDs or LUN numbers.
	Join bool `json:",omitzero"`
}

// Entry returns the target with a name, in any case.
func (c Config) Entry(name string) (Entry, bool) { return findEntry(c.Targets, name) }

func findEntry(entries []Entry, name string) (Entry, bool) {
	i := slices.IndexFunc(entries, func(e Entry) bool { return strings.EqualFold(e.Name, strings.TrimSpace(name)) })
	if i < 0 {
		return Entry{}, false
	}
	return entries[i], true
}

func (f *file) addTarget(v value) (err error) {
	e := Entry{Frontend: "auto"}
	if v.node.Kind == yaml.ScalarNode {
		err = text(e.addAddress)(v)
	} else {
		err = v.fields(map[string]reader{
			"name":     scalar(e.setName),
			"address":  list(text(e.addAddress)),
			"frontend": scalar(e.setFrontend),
			"socket": text(func(s string) error {
				e.Socket = v.besideFile(s)
				return nil
			}),
			"luns": list(scalar(e.addLUNs)),
			"id_ext": text(func(s string) error {
				e.IDExt = new(ioc.Extension)
				return into(e.IDExt, hexid.Parse[ioc.Extension])(s)
			}),
			"paths":     scalar(e.setMinPaths),
			"pkey":      text(into(&e.PKey, hexid.PKey)),
			"io_class":  text(into(&e.Class, hexid.Class)),
			"read_only": scalar(into(&e.ReadOnly, parseBool)),
			"join":      scalar(into(&e.Join, parseBool)),
			"optional":  scalar(into(&e.Optional, parseBool)),
		})
	}
	if err != nil {
		return err
	}
	if err := e.complete(); err != nil {
		return v.fail(err)
	}
	if _, taken := findEntry(f.targets, e.Name); taken {
		return v.fail(fmt.Errorf("another target has the name %.200s", e.Name))
	}
	f.targets = append(f.targets, e)
	if len(f.targets) > maxEntries {
		return v.fail(errTooMany)
	}
	return nil
}

func (e *Entry) complete() error {
	switch {
	case len(e.Paths) == 0:
		return errors.New("address is missing")
	case e.Socket != "" && e.Frontend == "auto":
		e.Frontend = "socket"
	case e.Socket != "" && e.Frontend != "socket":
		return fmt.Errorf("the %s frontend makes block devices, not a socket", e.Frontend)
	case e.Socket == "" && e.Frontend == "socket" && e.Name == "":
		return errors.New("the socket frontend needs the key socket, or a name from which to derive the socket's path")
	case e.Socket == "" && e.Frontend == "socket" && e.Name == "control":
		return errors.New("control.sock is the daemon's own socket; choose another name, or set the key socket")
	}
	if e.Name == "" {
		e.Name = e.Addresses[0]
	}
	return nil
}

var entryName = lazyregexp.New(`^[\pL\pN_][\pL\pM\pN_.-]*$`)

func (e *Entry) setName(name string) error {
	e.Name = name
	if utf8.RuneCountInString(name) > 64 || !entryName.MatchString(name) {
		return fmt.Errorf("%.64q is not up to 64 letters, digits, dots, dashes and underscores", name)
	}
	return nil
}

func (e *Entry) addAddress(address string) error {
	t, err := ParseTarget(address)
	e.Addresses = append(e.Addresses, address)
	e.Paths = append(e.Paths, t)
	if len(e.Paths) > maxAddresses {
		return fmt.Errorf("the limit is %d addresses", maxAddresses)
	}
	return err
}

func (e *Entry) setFrontend(kind string) error {
	e.Frontend = strings.ToLower(kind)
	if !slices.Contains([]string{"auto", "kernel", "ublk", "nbd", "socket"}, e.Frontend) {
		return fmt.Errorf("%.64q is not auto, kernel, ublk, nbd or socket", kind)
	}
	return nil
}

// maxPaths is our choice: four local ports to each of maxAddresses.
const maxPaths = 4 * maxAddresses

func (e *Entry) setMinPaths(number string) error {
	n, err := strconv.Atoi(number)
	if err != nil || n < 1 || n > maxPaths {
		return fmt.Errorf("%.64q is not a number of paths from 1 to %d; a target's addresses go under address", number,
			maxPaths)
	}
	e.MinPaths = n
	return nil
}

func (e *Entry) addLUNs(numbers string) error {
	for item := range strings.SplitSeq(numbers, ",") {
		n, err := strconv.ParseUint(strings.TrimSpace(item), 10, 64)
		if err != nil {
			return fmt.Errorf("%.64q is not a decimal LUN number", item)
		}
		if len(e.LUNs) == maxLUNs {
			return fmt.Errorf("the limit is %d LUNs", maxLUNs)
		}
		e.LUNs = append(e.LUNs, n)
	}
	return nil
}
