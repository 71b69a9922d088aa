package api

// The versions of a record. Releases without verbs refuse any but the first, and leave its file alone.
const (
	RecordVersion = 1
	// VerbsRecordVersion is only for a session that needs verbs.
	VerbsRecordVersion = 2
)

// Record is what a daemon needs to take a session over from its predecessor.
type Record struct {
	Version int `json:"version"`
	// Name is the session's, such as srp0.
	Name string `json:"path"`
	// Token tells its devices from those of every other session, in any directory and at any time.
	Token    string       `json:"token"`
	Frontend string       `json:"frontend"`
	Socket   string       `json:"socket"`
	ReadOnly bool         `json:"read_only"`
	Settings []string     `json:"settings"`
	Nexus    *Nexus       `json:"service"`
	Disks    []DiskRecord `json:"disks"`
	// LinuxWWIDs has, by LUN, the WWIDs that Linux spells otherwise. Disks has those by which every release knows them.
	LinuxWWIDs map[uint64]string `json:"linux_wwids,omitempty"`
	// Retired is the LUNs that stay out, even if they are wanted, until a login names them.
	Retired []uint64 `json:"retired,omitempty"`
	// Pruned has, by LUN, the WWID of each disk that the daemon has removed by itself and that nothing has replaced.
	Pruned map[uint64]string `json:"pruned,omitempty"`
	// Removed is the LUNs at which the session has removed a disk. They can still be retired.
	Removed []uint64 `json:"removed,omitempty"`
}

// DiskRecord is what a record knows of a disk. It converts to and from a session.Info.
type DiskRecord struct {
	Number      uint64 `json:"lun"`
	WWID        string `json:"wwid"`
	Vendor      string `json:"vendor"`
	Product     string `json:"product"`
	Size        int64  `json:"size"`
	BlockSize   int    `json:"block_size"`
	MaxTransfer int    `json:"max_transfer"`
	ReadOnly    bool   `json:"read_only"`
	Discard     bool   `json:"discard"`
}
