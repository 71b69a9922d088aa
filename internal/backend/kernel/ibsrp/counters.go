package ibsrp

import (
	"strconv"
	"strings"
	"time"
)

// Counters is what the kernel has counted for a disk. Requests that fail count as completed too.
type Counters struct {
	Reads, Writes         uint64
	ReadBytes, WriteBytes uint64
	ReadTime, WriteTime   time.Duration
	InFlight              uint64
	// Timeouts stays zero on kernels that do not count them.
	Timeouts uint64
}

// Counters reads a disk's counters. It leaves out ioerr_cnt, which counts each optional command that a disk lacks.
func (d Driver) Counters(s Session, disk Disk) Counters {
	// The fields of stat, from Linux's Documentation/block/stat.rst.
	const reads, readSectors, readTicks, writes, writeSectors, writeTicks, inFlight = 0, 2, 3, 4, 6, 7, 8
	var stat [inFlight + 1]uint64
	fields := strings.Fields(d.Block(disk.Device).Sysfs().Text("stat"))
	for i := range min(len(stat), len(fields)) {
		stat[i], _ = strconv.ParseUint(fields[i], 10, 64) // the kernel has written it
	}
	return Counters{
		Reads: stat[reads], Writes: stat[writes], InFlight: stat[inFlight],
		ReadBytes: sectorSize * stat[readSectors], WriteBytes: sectorSize * stat[writeSectors],
		ReadTime:  time.Duration(stat[readTicks]) * time.Millisecond,
		WriteTime: time.Duration(stat[writeTicks]) * time.Millisecond,
		Timeouts:  d.unit(s, disk.Number).Number("iotmo_cnt"),
	}
}

// sectorSize is the unit of sysfs, whatever a disk's block size is.
const sectorSize = 512
