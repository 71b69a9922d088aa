package ibsrp

import (
	"os"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/pin"
)

func TestReleasedRecord(t *testing.T) {
	pin.Format[record](t, "record.json")

	released := pin.Samples(t, "record.json")[0]
	d := Driver{Root: t.TempDir()}
	check.NoError(t, os.MkdirAll(d.Root+"/run/srpinit/kernel", 0o755))
	check.NoError(t, os.WriteFile(d.Root+"/run/srpinit/kernel/host3.42.json", released, 0o644))
	loaded, err := d.load(Session{Name: "host3", inode: 42})
	check.NoError(t, err)
	pin.Value(t, released, loaded)
}
