package blockdev

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// lastWords is a path at which the child of a test ends, after those before it.
const lastWords = "last words"

func TestMain(m *testing.M) {
	if len(os.Args) < 2 || os.Args[1] != FlushCommand {
		m.Run()
		return
	}
	paths := os.Args[2:]
	if i := slices.Index(paths, lastWords); i >= 0 {
		paths = paths[:i]
	}
	ServeFlush(os.Stdout, paths)
}

func TestOneChildReportsEachFlush(t *testing.T) {
	dir := t.TempDir()
	good, absent := filepath.Join(dir, "good"), filepath.Join(dir, "absent")
	check.NoError(t, os.WriteFile(good, []byte("data"), 0o600))
	unreached := filepath.Join(dir, "unreached")
	check.NoError(t, os.WriteFile(unreached, []byte("data"), 0o600))

	results := Flush(t.Context(), []string{absent, good, lastWords, unreached})

	check.ErrorHas(t, results[0], "no such file")
	check.NoError(t, results[1])
	check.That(t, errors.Is(results[3], errUnreported), "a flush that was never made gives %v", results[3])
}

func TestARefusalToFlushTheCacheKeepsItsKind(t *testing.T) {
	err := flushReport{Failure: ErrCache.Error() + ": input/output error"}.err()
	check.That(t, errors.Is(err, ErrCache), "it gives %v", err)
}
