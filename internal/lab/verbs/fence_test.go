//go:build lab

package verbs

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// block is 4 KiB that a test writes to one place of LUN 0. Its name is that of a file in the shared directory.
type block struct{ name, data string }

// blockCDB is the start of the command that writes it, with FUA.
const blockCDB = "\x2a\x08\x00\x00\x00\x48\x00\x00\x08"

func newBlock(t *testing.T, name string) block {
	t.Helper()
	b := block{name, strings.Repeat(rand.Text()[:16], 256)}
	check.NoError(t, os.WriteFile(filepath.Join(labtest.Dir(), name), []byte(b.data), 0o644))
	return b
}

func (b block) writeTo(device string) string {
	return "dd if=$SRPLAB_DIR/" + b.name + " of=" + device + " bs=4k seek=9 oflag=direct,dsync status=none"
}

// wantToOutlast checks that the block is stored, and still is after old packets have reached the target.
func (b block) wantToOutlast(t *testing.T, device string, deliver func()) {
	t.Helper()
	const stored = "dd if=" + lun0File + " bs=4k skip=9 count=1 status=none"
	check.That(t, on(t, "target", stored) == b.data, "the %s block is not stored", b.name)
	deliver()
	on(t, "client", "dd of=/dev/null bs=4k count=8 iflag=direct if="+device) // these follow them through the target
	check.That(t, on(t, "target", stored) == b.data, "a held write has replaced the %s block", b.name)
}

// The held write has immediate data, so it lands unless the next login has closed its channel.
func TestALoginFencesAHeldWriteOnRoCE(t *testing.T) {
	begin(t)
	device := root.login(t, ublk+at("192.0.2.2")).LUNs[0].Device
	older, newer := newBlock(t, "older"), newBlock(t, "newer")

	mend := labtest.HoldUp(t, "192.0.2.2")
	on(t, "client", "rm -f written; ("+older.writeTo(device)+"; : >written) &>/dev/null &")
	root.awaitPaths(t, 0)
	deliver := mend([]byte(older.data))
	on(t, "client", "until [ -e written ]; do sleep 0.1; done; "+newer.writeTo(device))
	newer.wantToOutlast(t, device, deliver)
}

// The old channel stays open on the target, and its write is held for longer than the packet lifetime.
// So it lands unless the target has to fetch its data, and can no longer do that.
func TestAFailoverFencesAHeldWriteOnRoCE(t *testing.T) {
	begin(t)
	device := root.login(t, ublk+"--set path_policy=failover "+at("192.0.2.2", "203.0.113.2")).LUNs[0].Device
	older, newer := newBlock(t, "older"), newBlock(t, "newer")

	mend := labtest.HoldUp(t, "192.0.2.2")
	on(t, "client", older.writeTo(device)+"; "+newer.writeTo(device))
	newer.wantToOutlast(t, device, mend([]byte(blockCDB)))
}
