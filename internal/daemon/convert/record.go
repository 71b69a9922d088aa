package convert

import (
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/session"
)

// RecordDisk appends a disk to a record. formerWWID is its name in the first release, if that is another.
func RecordDisk(r *api.Record, info session.Info, formerWWID string) {
	if formerWWID != "" {
		if r.LinuxWWIDs == nil {
			r.LinuxWWIDs = make(map[uint64]string)
		}
		r.LinuxWWIDs[info.Number], info.WWID = info.WWID, formerWWID
	}
	r.Disks = append(r.Disks, api.DiskRecord(info))
}

// RecordedDisk returns one of a record's disks as [RecordDisk] has taken it.
func RecordedDisk(r *api.Record, d api.DiskRecord) (info session.Info, formerWWID string) {
	if linux := r.LinuxWWIDs[d.Number]; linux != "" {
		formerWWID, d.WWID = d.WWID, linux
	}
	return session.Info(d), formerWWID
}
