package device

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func newBackends(t *testing.T) backends {
	return backends{block: t.TempDir(), notes: filepath.Join(t.TempDir(), "nbd")}
}

// put gives a device an attribute with a new inode.
func (b backends) put(t *testing.T, name, attribute, value string) {
	t.Helper()
	dir := filepath.Join(b.block, name)
	check.NoError(t, os.MkdirAll(dir, 0o755))
	check.NoError(t, os.WriteFile(dir+"/draft", []byte(value+"\n"), 0o644))
	check.NoError(t, os.Rename(dir+"/draft", filepath.Join(dir, attribute)))
}

func TestAKernelThatKeepsTheBackendGetsNoNote(t *testing.T) {
	b := newBackends(t)
	b.put(t, "nbd0", "pid", "7")
	b.put(t, "nbd0", "backend", "ours")
	check.NoError(t, b.keep("nbd0", "ours"))
	check.DeepEqual(t, b.find("ours"), []string{"nbd0"})
	check.That(t, !sysfs.At(b.notes).Has(""), "there are notes")
	check.NoError(t, b.forget("ours"))
}

func TestANoteFitsOnlyItsOwnConnection(t *testing.T) {
	b := newBackends(t)
	for _, name := range []string{"nbd0", "nbd1", "nbd2"} {
		b.put(t, name, "pid", "7")
	}
	check.NoError(t, b.keep("nbd1", "srpinit/first"))
	check.NoError(t, b.keep("nbd2", "srpinit/second"))
	check.DeepEqual(t, b.find("srpinit/first"), []string{"nbd1"})

	b.put(t, "nbd1", "pid", "7") // another program has connected it anew
	check.Equal(t, len(b.find("srpinit/first")), 0)

	check.NoError(t, b.forget("srpinit/first"))
	check.Equal(t, len(sysfs.At(b.notes).List("", "*")), 1)
	check.Equal(t, b.of("nbd2"), "srpinit/second")
}
