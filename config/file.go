package config

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

const formatVersion = "1"

// file is what a config file says. Its tunables have been checked, but other sources may override them.
type file struct {
	tunables    map[string]value
	targets     []Entry
	mounts      []Mount
	allow, deny Rules

	table []tunable
}

// readFile reads and checks a config file. An empty path gives an empty file.
func readFile(path string) (*file, error) {
	f := &file{tunables: make(map[string]value), table: new(Config).tunables()}
	if path == "" {
		return f, nil
	}
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	content, err := readText(path)
	if err != nil {
		return nil, err
	}
	root, err := parseDocument(path, content)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	var mounts []value // read last, as they name targets
	sections := map[string]reader{
		"version": scalar(checkVersion),
		"targets": f.addTargets,
		"mounts": list(func(v value) error {
			mounts = append(mounts, v)
			return nil
		}),
		"allow": list(func(v value) error { return f.allow.add(v, true) }),
		"deny":  list(func(v value) error { return f.deny.add(v, false) }),
	}
	err = value{root, path, "", new(maxExpanded)}.members(func(key string, v value) error {
		if read := sections[key]; read != nil {
			return read(v)
		}
		return f.addTunable(key, v)
	})
	for i := 0; i < len(mounts) && err == nil; i++ {
		err = f.addMount(mounts[i])
	}
	return f, err
}

// addTargets reads the targets. An empty list means that there are to be none.
// The key without a value does not, as a file that was cut short may end there.
func (f *file) addTargets(v value) error {
	if !isNull(v.node) {
		f.targets = []Entry{}
	}
	return v.each(f.addTarget)
}

func checkVersion(version string) error {
	if version != formatVersion {
		return fmt.Errorf("this srpinit reads only version %s of the format", formatVersion)
	}
	return nil
}

// addTunable reads a tunable. It takes mad.timeout as one key, or as two that are nested.
func (f *file) addTunable(key string, v value) error {
	i := slices.IndexFunc(f.table, func(t tunable) bool { return plainKey(t.key) == key })
	if i < 0 {
		return f.addGroup(key, v)
	}
	t := f.table[i]
	if _, given := f.tunables[t.key]; given {
		return v.fail(errors.New("the key is given twice"))
	} else if isNull(v.node) {
		return nil
	}
	read := scalar
	if strings.HasPrefix(t.key, "initiator_") {
		read = text
	}
	f.tunables[t.key] = v
	validate := read(func(s string) error {
		_, err := t.set(s)
		return err
	})
	return validate(v)
}

func (f *file) addGroup(key string, v value) error {
	var inside []string
	for _, t := range f.table {
		if strings.HasPrefix(plainKey(t.key), key+"_") {
			inside = append(inside, t.key)
		}
	}
	switch {
	case len(inside) == 0:
		return v.fail(errors.New("there is no such key; there are targets, mounts, allow, deny and the tunables"))
	case isNull(v.node):
		return nil
	case v.node.Kind != yaml.MappingNode:
		return v.fail(fmt.Errorf("there is no such key; there are: %s", strings.Join(inside, ", ")))
	}
	return v.members(func(inner string, member value) error { return f.addTunable(key+"_"+inner, member) })
}

// setting returns a tunable's text.
func (f *file) setting(key string) string {
	v := f.tunables[key]
	if key == "rules" || key == "run_dir" {
		return v.besideFile(strings.TrimSpace(v.node.Value))
	}
	return strings.TrimSpace(v.node.Value)
}

// add reads one rule, which is IDs and options, or the word all.
func (rules *Rules) add(v value, allow bool) (err error) {
	if len(*rules) == maxRules {
		return v.fail(fmt.Errorf("the limit is %d rules", maxRules))
	}
	r := Rule{Allow: allow, Origin: v.origin()}
	if v.node.Kind == yaml.ScalarNode && strings.EqualFold(v.node.Value, "all") {
		*rules = append(*rules, r)
		return nil
	}
	err = v.members(func(key string, member value) error {
		read := text
		if _, option := optionRanges[key]; option && !allow {
			return member.fail(errors.New("only an allow rule takes tuning keys"))
		} else if option {
			read = scalar
		}
		return read(func(s string) error {
			if s == "" { // as a template leaves it, and then it must not match everything
				return errors.New("it is empty")
			}
			return r.set(key, s)
		})(member)
	})
	if err == nil && len(v.node.Content) == 0 {
		err = v.fail(errors.New("the rule is empty; to match everything, write all"))
	}
	*rules = append(*rules, r)
	return err
}
