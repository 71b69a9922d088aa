// Package pin checks that a released format is only ever added to.
//
// A golden file in testdata/released holds what the release wrote. Never edit or regenerate one:
// a new key passes as it is, and a later release adds files of its own.
package pin

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// Path returns the path of a golden file of the package under test.
func Path(name string) string { return filepath.Join("testdata", "released", name) }

// Samples returns the JSON values in a golden file. The first has every field filled.
// Any others have zero values, which show what the release wrote even when it was empty.
func Samples(t check.T, name string) []json.RawMessage {
	t.Helper()
	content, err := os.ReadFile(Path(name))
	check.NoError(t, err)
	var samples []json.RawMessage
	decoder := json.NewDecoder(bytes.NewReader(content))
	for decoder.More() {
		var sample json.RawMessage
		check.NoError(t, decoder.Decode(&sample))
		samples = append(samples, sample)
	}
	check.That(t, len(samples) > 0, "%s is empty", name)
	return samples
}

// Format asserts that a T reads each sample in a golden file, and writes all of it back.
func Format[T any](t check.T, name string) {
	t.Helper()
	for _, sample := range Samples(t, name) {
		var value T
		check.NoError(t, json.Unmarshal(sample, &value))
		Value(t, sample, &value)
	}
}

// Value asserts that the JSON of value has all that released has.
func Value[T any](t check.T, released []byte, value T) {
	t.Helper()
	written, err := json.Marshal(value)
	check.NoError(t, err)
	JSON(t, released, written)
}

// JSON asserts that written has each key of released, with the same spelling, type and value.
func JSON(t check.T, released, written []byte) {
	t.Helper()
	changes := compare("", decode(t, released), decode(t, written))
	check.That(t, len(changes) == 0, "a released format has changed:\n%s", strings.Join(changes, "\n"))
}

func decode(t check.T, text []byte) (value any) {
	t.Helper()
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber() // a float64 would round GUIDs
	check.NoError(t, decoder.Decode(&value))
	return value
}

func compare(path string, released, written any) (changes []string) {
	changed := []string{fmt.Sprintf("%s was %s, and is %s", path, encode(released), encode(written))}
	switch released := released.(type) {
	case map[string]any:
		object, ok := written.(map[string]any)
		if !ok {
			return changed
		}
		for _, key := range slices.Sorted(maps.Keys(released)) {
			member, present := object[key]
			if present {
				changes = append(changes, compare(path+"."+key, released[key], member)...)
			} else {
				changes = append(changes, path+"."+key+" is missing")
			}
		}
	case []any:
		array, ok := written.([]any)
		if !ok || len(array) != len(released) {
			return changed
		}
		for i := range released {
			changes = append(changes, compare(fmt.Sprintf("%s[%d]", path, i), released[i], array[i])...)
		}
	default:
		if released != written {
			return changed
		}
	}
	return changes
}

func encode(decoded any) []byte {
	text, _ := json.Marshal(decoded) // it came from JSON
	return text
}
