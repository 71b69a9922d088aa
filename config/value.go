package config

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// value is a place in a file. Its errors name the file, the line and the key.
type value struct {
	node      *yaml.Node
	file, key string
	budget    *int
}

func (v value) origin() string {
	if v.node.Line == 0 {
		return v.file + ": " + v.key
	}
	return fmt.Sprintf("%s:%d", v.file, v.node.Line)
}

func (v value) fail(err error) error {
	switch {
	case err == nil:
		return nil
	case v.node.Line == 0 || v.key == "":
		return fmt.Errorf("%s: %w", v.origin(), err)
	}
	return fmt.Errorf("%s: %s: %w", v.origin(), v.key, err)
}

// at returns the value of a child node, with an alias resolved, and counts its size against the budget.
func (v value) at(n *yaml.Node, key string) (value, error) {
	const overhead = 16
	v.node, v.key = n, key
	if n.Kind == yaml.AliasNode {
		v.node = n.Alias
	}
	*v.budget -= overhead + len(v.node.Value)
	if *v.budget < 0 {
		return v, v.fail(errors.New("with its aliases expanded, the file is larger than the limit of 8 MiB"))
	}
	return v, nil
}

// members calls f for each key, in its plain spelling. The keys of a YAML merge come last, unless they are overridden.
func (v value) members(f func(key string, member value) error) error {
	seen := make(map[string]bool)
	for queue := []value{v}; len(queue) > 0; queue = queue[1:] {
		m, own := queue[0], make(map[string]bool)
		if m.node.Kind != yaml.MappingNode {
			return m.fail(errors.New("it must be keys with values"))
		}
		for pair := range slices.Chunk(m.node.Content, 2) {
			key := plainKey(pair[0].Value)
			*v.budget -= len(pair[0].Value) // an alias repeats the keys too
			member, err := m.at(pair[1], strings.TrimPrefix(fmt.Sprintf("%s.%.64s", v.key, pair[0].Value), "."))
			switch {
			case err != nil:
			case pair[0].Tag == "!!merge":
				err = member.each(func(merged value) error {
					queue = append(queue, merged)
					return nil
				})
			case own[key]:
				err = member.fail(errors.New("the key is given twice"))
			case !seen[key]:
				err = f(key, member)
			}
			own[key], seen[key] = true, true
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// reader checks a value and stores it.
type reader func(value) error

// fields reads a mapping that may have only those keys. One without a value counts as left out.
func (v value) fields(readers map[string]reader) error {
	return v.members(func(key string, member value) error {
		read := readers[key]
		if read == nil {
			known := strings.Join(slices.Sorted(maps.Keys(readers)), ", ")
			return member.fail(fmt.Errorf("there is no such key; there are: %s", known))
		}
		if isNull(member.node) {
			return nil
		}
		return read(member)
	})
}

// each reads the items of a list, or else the one value.
func (v value) each(read reader) error {
	if isNull(v.node) {
		return nil
	} else if v.node.Kind != yaml.SequenceNode {
		return read(v)
	}
	for i, n := range v.node.Content {
		item, err := v.at(n, fmt.Sprintf("%s[%d]", v.key, i))
		if err == nil {
			err = read(item)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func list(read reader) reader { return func(v value) error { return v.each(read) } }

// scalar reads one value as it was typed.
func scalar(take func(string) error) reader {
	return func(v value) error {
		if v.node.Kind != yaml.ScalarNode || isNull(v.node) {
			return v.fail(errors.New("it must be a single value"))
		}
		return v.fail(take(strings.TrimSpace(v.node.Value)))
	}
}

// text reads one value that must be a string, such as an ID that looks like a number.
func text(take func(string) error) reader {
	return func(v value) error {
		if v.node.Tag == converted {
			return v.fail(errors.New("it must be text; quote it"))
		}
		return scalar(take)(v)
	}
}

// besideFile resolves a relative path.
func (v value) besideFile(path string) string {
	if filepath.IsAbs(path) || path == "" {
		return path
	}
	return filepath.Join(filepath.Dir(v.file), path)
}
