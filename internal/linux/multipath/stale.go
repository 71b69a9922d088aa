package multipath

import (
	"bytes"
	"encoding/hex"
	"os"
	"path/filepath"
	"strings"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
)

// A new disk gets the name and the number of one that has just gone. Until udev has caught up, its database and
// multipathd still have the old disk's WWID for them, and a map made then has the wrong disk as a path.

// isAnothers reports whether a WWID, as multipath spells it, is certainly not that of a SCSI disk.
// It can tell only for the types EUI-64 and NAA.
func isAnothers(wwid string, path blockdev.Device) bool {
	if !strings.HasPrefix(wwid, "2") && !strings.HasPrefix(wwid, "3") {
		return false
	}
	designator, err := hex.DecodeString(wwid[1:])
	if err != nil {
		return false
	}
	page, _ := os.ReadFile(filepath.Join(path.Sysfs().Path, "device/vpd_pg83")) // without it, nothing is certain
	return len(page) > 0 && !bytes.Contains(page, designator) && !bytes.Contains(page, []byte(wwid[1:]))
}

// udevKnows reports whether udev's database has an entry for a disk, and not one for an earlier disk with its number.
func udevKnows(path blockdev.Device) bool {
	entry, err := os.ReadFile(filepath.Join(path.Root, "run/udev/data", "b"+path.Sysfs().Text("dev")))
	for line := range strings.Lines(string(entry)) {
		if wwid, ok := strings.CutPrefix(line, "E:ID_SERIAL="); ok {
			return !isAnothers(strings.TrimSpace(wwid), path)
		}
	}
	return err == nil
}
