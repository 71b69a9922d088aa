package resolve

import (
	"time"

	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// Drain is a local port or a target port that an operator has taken out of use.
type Drain struct {
	// Port is as status prints it.
	Port  string    `json:"port"`
	Since time.Time `json:"since"`
	// Paths is the kernel's sessions that the drain has ended. A userspace session keeps its drained paths.
	Paths []DrainedPath `json:"paths"`
}

// DrainedPath is a session that a drain has ended.
type DrainedPath struct {
	// Key is the session's, as in up's record.
	Key        string        `json:"key"`
	LocalPort  string        `json:"local_port"`
	TargetPort string        `json:"target_port"`
	IOCGUID    mad.GUID      `json:"ioc_guid,string"`
	IDExt      ioc.Extension `json:"id_ext,string"`
	// WWIDs is those of its disks.
	WWIDs []string `json:"wwids"`
}
