package config

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

// LUKS is the encrypted containers beneath a mount.
type LUKS struct {
	// Containers is in the order in which they are opened.
	Containers []Container
}

// Container is a LUKS container, like a line of crypttab.
type Container struct {
	Source Source
	// Name is the one in /dev/mapper. If it is empty, that is luks- and the container's UUID.
	Name string
	// KeyFile is a path. All that is in the file is the key.
	KeyFile string
}

// Containers returns those that srpinit is to open for m.
func (m Mount) Containers() []Container {
	if m.LUKS == nil {
		return nil
	}
	return m.LUKS.Containers
}

func keyFileInto(keyFile *string) reader {
	return func(v value) error {
		return text(func(path string) error {
			const pathMax = 4095
			if path == "" || path == "-" || path == "none" || len(path) > pathMax {
				return errors.New("it must be the path of a file, as srpinit asks for no passphrase")
			}
			*keyFile = v.besideFile(path)
			return plainText(path)
		})(v)
	}
}

// addContainer reads an item of luks, which may be just a source.
func (f *file) addContainer(m *Mount, v value) (err error) {
	var c Container
	source := text(func(s string) error { return f.setSource(&c.Source, s) })
	if len(v.node.Content) == 0 {
		err = source(v)
	} else {
		err = v.fields(map[string]reader{"source": source, "name": text(c.setName), "key_file": keyFileInto(&c.KeyFile)})
	}
	switch {
	case err != nil:
		return err
	case c.Name != "" && slices.ContainsFunc(m.Containers(), func(other Container) bool { return other.Name == c.Name }):
		return v.fail(fmt.Errorf("another container has the name %s", c.Name))
	case len(m.Containers()) == maxEntries:
		return v.fail(errTooMany)
	}
	m.LUKS = &LUKS{append(m.Containers(), c)}
	return nil
}

var (
	mapperName = lazyregexp.New(`^\w[\w.+@:-]{0,126}$`)
	// namedByUUID is how installers name a container.
	namedByUUID = lazyregexp.New(`^/dev/mapper/(luks-([[:xdigit:]-]{36}))$`)
)

func (c *Container) setName(name string) error {
	if !mapperName.MatchString(name) || name == "control" {
		return fmt.Errorf("%.64q is not a name for /dev/mapper: use letters, digits, '.', '-' and '_'", name)
	}
	c.Name = name
	return nil
}

// completeContainers gives m's containers its key file and its source, where they have none.
// A key file alone says that the source is a container.
func (m *Mount) completeContainers(keyFile string) error {
	if m.LUKS == nil && keyFile != "" {
		m.LUKS = &LUKS{[]Container{{}}}
	}
	for i := range m.Containers() {
		c := &m.LUKS.Containers[i]
		if match := namedByUUID.FindStringSubmatch(m.Source.Value); match != nil && c.Source == (Source{}) {
			c.Source, c.Name = Source{Kind: "UUID", Value: match[2]}, match[1]
		}
		c.Source, c.KeyFile = cmp.Or(c.Source, m.Source), cmp.Or(c.KeyFile, keyFile)
		switch {
		case c.KeyFile == "":
			return fmt.Errorf("key_file is missing for the container %v", c.Source)
		case c.Source.Kind == "DEVICE" && c.Source.Value == "/dev/mapper/"+c.Name:
			return fmt.Errorf("source is missing for the container %s", c.Name)
		}
	}
	return nil
}
