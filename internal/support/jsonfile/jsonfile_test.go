package jsonfile_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/support/jsonfile"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestWriteWhereNoFileCanBeMade(t *testing.T) {
	long := strings.Repeat("x", 2*os.Getpagesize())
	for name, tc := range map[string]struct {
		before, after string
		works         bool
	}{
		"nothing changes":       {long, long, true},
		"one byte of a big one": {long + "0" + long, long + "1" + long, true},
		"it grows":              {"a", "abc", true},
		"it shrinks":            {"abc", "a", true},
		"two pages change":      {"0" + long + "0", "1" + long + "1", false},
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "state.json")
			check.NoError(t, jsonfile.Write(path, &tc.before))
			check.NoError(t, os.MkdirAll(path+".new/occupied", 0o700))
			check.Equal(t, jsonfile.Write(path, &tc.after) == nil, tc.works)

			want := tc.before
			if tc.works {
				want = tc.after
			}
			b, err := os.ReadFile(path)
			check.NoError(t, err)
			var got string
			check.NoError(t, json.Unmarshal(b, &got))
			check.That(t, got == want, "the file holds %.20q", got)
		})
	}
}
