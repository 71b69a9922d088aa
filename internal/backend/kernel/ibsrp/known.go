package ibsrp

import (
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/linux/multipath"
)

// knownDisk is a disk's first WWID and its largest size. Inode tells its device from a later one at the same LUN.
type knownDisk struct {
	Inode uint64 `json:"inode"`
	WWID  string `json:"wwid"`
	Size  int64  `json:"size"`
}

func (d Driver) knownDisk(s Session, disk Disk) knownDisk {
	var stat unix.Stat_t
	_ = unix.Stat(d.unit(s, disk.Number).Path, &stat) // one that has gone matches nothing
	known := knownDisk{Inode: stat.Ino, WWID: disk.WWID, Size: disk.Size}
	if !s.Ours() {
		return known
	}
	if before := s.record.Disks[disk.Number]; before.Inode == known.Inode {
		known.WWID, known.Size = before.WWID, max(before.Size, disk.Size)
	}
	return known
}

// knownDisks returns what to keep in the record of s.
func (d Driver) knownDisks(s Session) map[uint64]knownDisk {
	disks, _ := d.Disks(s)
	if len(disks) == 0 {
		return nil
	}
	known := make(map[uint64]knownDisk)
	for _, disk := range disks {
		known[disk.Number] = d.knownDisk(s, disk)
	}
	return known
}

// Expected returns the WWID and the size that a disk's users count on.
func (d Driver) Expected(s Session, disk Disk) (wwid string, size int64) {
	known := d.knownDisk(s, disk)
	return known.WWID, max(known.Size, d.MapSize(disk))
}

// MapSize returns the size of a disk's multipath map, or zero if it has none.
func (d Driver) MapSize(disk Disk) int64 {
	m, mapped := multipath.MapOn(d.Block(disk.Device))
	if !mapped {
		return 0
	}
	return m.Size()
}
