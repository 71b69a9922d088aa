package hotplug

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestBellRingsForANewFile(t *testing.T) {
	dir := t.TempDir()
	b, err := NewBell(time.Millisecond, dir)
	check.NoError(t, err)
	defer b.Close()
	for _, name := range []string{"first", "second"} {
		check.NoError(t, os.WriteFile(filepath.Join(dir, name), nil, 0o600))
		select {
		case <-b.C:
		case <-time.After(time.Minute):
			t.Fatal("it has not rung for the", name)
		}
	}
}
