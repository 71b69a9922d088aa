package config_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/pin"
)

func TestReleasedTunableNames(t *testing.T) {
	names, err := os.ReadFile(pin.Path("tunables.txt"))
	check.NoError(t, err)
	for name := range strings.FieldsSeq(string(names)) {
		check.That(t, slices.Contains(config.Keys(), name), "the tunable %s is gone", name)
	}
}

// full.yaml states every key of format 1, and each tunable with a value that is not its default.
func TestReleasedFileMeansTheSame(t *testing.T) {
	pin.JSON(t, pin.Samples(t, "full.json")[0], loadReleased(t, "full.yaml"))
	pin.JSON(t, pin.Samples(t, "short.json")[0], loadReleased(t, "short.yaml"))
}

// loadReleased returns the JSON of what a file means, as if it were in /etc/srpinit.
func loadReleased(t *testing.T, name string) []byte {
	path, err := filepath.Abs(pin.Path(name))
	check.NoError(t, err)
	cfg, err := config.Load(config.Sources{File: path})
	check.NoError(t, err)
	check.DeepEqual(t, cfg.Warnings, nil)
	slices.Sort(cfg.Settings)
	text, err := json.Marshal(data(reflect.ValueOf(cfg)))
	check.NoError(t, err)
	return []byte(strings.ReplaceAll(string(text), filepath.Dir(path), "/etc/srpinit"))
}

// data turns structs into maps without their functions, which JSON cannot hold.
func data(v reflect.Value) any {
	if v.Kind() != reflect.Struct {
		return v.Interface()
	}
	members := make(map[string]any)
	for field, member := range v.Fields() {
		if field.IsExported() && member.Kind() != reflect.Func {
			members[field.Name] = data(member)
		}
	}
	return members
}
