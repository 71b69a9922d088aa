package multipath

import (
	"bytes"
	"context"
	"encoding/hex"
	"os"
	"path/filepath"
	"strings"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// A new disk gets the name and the number of one that has just gone. Until udev has caught up, its database and
// multipathd still have the old disk's WWID for them, and a map made then has the wrong disk as a path.
// Even the right disk leaves its map again, when the old one's removal arrives.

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

// udevKnows reports whether udev has finished with a disk, and its entry is not that of an earlier one with its number.
// The WWID cannot show that alone, since a path that comes back has the same.
func udevKnows(path blockdev.Device) bool {
	dir := path.Sysfs()
	entry, err := os.ReadFile(filepath.Join(path.Root, "run/udev/data", "b"+dir.Text("dev")))
	if err != nil {
		return false
	}
	field := func(prefix string) string {
		_, rest, _ := strings.Cut("\n"+string(entry), "\n"+prefix)
		value, _, _ := strings.Cut(rest, "\n")
		return value
	}
	if field("E:ID_PROCESSING=") == "1" || isAnothers(field("E:ID_SERIAL="), path) {
		return false
	}
	if sequence := field("S:disk/by-diskseq/"); sequence != "" { // the kernel never gives that number twice
		return sequence == dir.Text("diskseq")
	}
	return !sysfs.At(path.Root).Has("run/udev/queue")
}

// isBusy reports whether multipathd has events left, such as the removal of a name's earlier disk.
func (d Daemon) isBusy(ctx context.Context) bool {
	status, _ := d.ask(ctx, "show status") // the next command reports that
	return strings.Contains(status, "busy: True")
}
