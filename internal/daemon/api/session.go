package api

import (
	"net/netip"
	"time"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/session"
)

// Options narrows or overrides what a request's targets say.
type Options struct {
	LUNs       []uint64       `json:"LUNs"`
	IDExt      *ioc.Extension `json:"IDExt"`
	Class      ioc.Class      `json:"Class"`
	PKey       mad.PKey       `json:"PKey"`
	Single     bool           `json:"Single"`
	RequireAll bool           `json:"RequireAll"`
	Rules      config.Rules   `json:"Rules,omitempty"`
	// Suppressed is the directory that lists the sessions that are to stay logged out.
	Suppressed   string     `json:"Holds,omitempty"`
	Fabric       bool       `json:"Fabric,omitempty"`
	Except       []mad.GUID `json:"Except,omitempty"`
	IgnoreDrains bool       `json:"IgnoreDrains,omitempty"`
	PreferUDP    bool       `json:"PreferUDP,omitempty"`
}

// AttachOptions says how a login presents its disks.
type AttachOptions struct {
	Frontend string `json:"Frontend"`
	Socket   string `json:"Socket"`
	ReadOnly bool   `json:"ReadOnly"`
	// Exclusive refuses a session that is already attached.
	Exclusive bool `json:"Exclusive"`
	// Join vouches that LUNs with one WWID are one disk. Earlier releases ignore it.
	Join bool `json:"Join,omitempty"`
}

// Nexus is the paths of a session.
type Nexus struct {
	// Name and First decide the names of its exports.
	Name  string `json:"name"`
	First bool   `json:"first"`
	// Paths is those with the port IDs that name the session.
	Paths []Path `json:"paths"`
	// Active is the index of the one to try first.
	Active int `json:"active"`
	// LUNs is those that are wanted, or all if it is empty.
	LUNs []uint64 `json:"luns"`

	// Earlier releases take all Paths for one service. They ignore the rest, and so stay off the other services.
	Joined  []Path    `json:"joined,omitempty"`
	Aliases []Alias   `json:"aliases,omitempty"`
	Awaited []Awaited `json:"awaited,omitempty"`
	// JoinedNames has, by the key of its port IDs, the Name of each joined service.
	JoinedNames map[string]string `json:"joined_names,omitempty"`
	// Followed is the TARGETs on InfiniBand, which may gain paths.
	Followed []Awaited `json:"followed,omitempty"`
}

// Alias says that the joined paths with the port IDs in Key have one of the session's LUNs under another number.
type Alias struct {
	Key string `json:"key"`
	LUN uint64 `json:"lun"`
	As  uint64 `json:"as"`
}

// Awaited is a TARGET that has not answered yet, with the options of its login.
type Awaited struct {
	Address string         `json:"address"`
	Target  config.Target  `json:"target"`
	IDExt   *ioc.Extension `json:"id_ext,omitempty"`
	Class   ioc.Class      `json:"io_class,omitempty"`
	PKey    mad.PKey       `json:"pkey,omitempty"`
	Rules   config.Rules   `json:"rules,omitempty"`
	Join    bool           `json:"join,omitempty"`
	Ports   []string       `json:"ports,omitempty"`
}

// Path is one way to a service entry, with all that a login needs.
type Path struct {
	Address     string               `json:"address"`
	Local       netip.Addr           `json:"local"`
	Peer        netip.Addr           `json:"peer"`
	PKey        mad.PKey             `json:"pkey"`
	ServiceID   connection.ServiceID `json:"service_id,string"`
	IOCGUID     mad.GUID             `json:"ioc_guid,string"`
	IDExt       ioc.Extension        `json:"id_ext,string"`
	Class       ioc.Class            `json:"io_class"`
	GUID        mad.GUID             `json:"initiator_guid,string"`
	Ext         ioc.Extension        `json:"initiator_ext,string"`
	MessageSize int                  `json:"message_size"`
	QueueDepth  int                  `json:"queue_depth"`
	MaxTransfer int                  `json:"max_transfer"`
	AskedDepth  int                  `json:"asked_depth,omitempty"`
	// Adapter and Transport are set on a path through verbs. Earlier releases would take that for one over UDP.
	Adapter   string `json:"adapter,omitempty"`
	Transport string `json:"transport,omitempty"`
}

// Attachment is a session and its disks.
type Attachment struct {
	Frontend string `json:"Frontend"`
	Socket   string `json:"Socket"`
	// Name is the session's, such as srp0.
	Name       string        `json:"Path"`
	Port       string        `json:"Port"`
	Address    string        `json:"Address"`
	Paths      []Path        `json:"Paths"`
	IOCGUID    mad.GUID      `json:"IOCGUID"`
	IDExt      ioc.Extension `json:"IDExt"`
	Initiator  string        `json:"Initiator"`
	Target     string        `json:"Target"`
	State      string        `json:"State"`
	Reason     string        `json:"Reason"`
	QueueDepth int           `json:"QueueDepth"`
	Reconnects uint64        `json:"Reconnects"`
	Retries    uint64        `json:"Retries"`
	Counters   *mad.Stats    `json:"Counters"`
	Disks      []Disk        `json:"Disks"`
	Ours       bool          `json:"Ours"`
	Reused     bool          `json:"Reused"`
	Channels   int           `json:"Channels,omitempty"`
	Unchecked  string        `json:"Unchecked,omitempty"`
	DownSince  time.Time     `json:"DownSince,omitzero"`
	PathStates []PathState   `json:"PathStates,omitempty"`
	Trouble    string        `json:"Trouble,omitempty"`
	Timers     []Timer       `json:"Timers,omitempty"`
	Retired    []uint64      `json:"Retired,omitempty"`
	Removed    []uint64      `json:"Removed,omitempty"`
	Awaited    []string      `json:"Awaited,omitempty"`
}

// Timer is one of the times that rule a session's recovery. Its Length is negative if it is off.
type Timer struct {
	Name   string        `json:"Name"`
	Length time.Duration `json:"Length"`
}

// PathState is the condition of one of a session's paths.
type PathState struct {
	State      string    `json:"State"`
	Reason     string    `json:"Reason,omitempty"`
	DownSince  time.Time `json:"DownSince,omitzero"`
	Reconnects uint64    `json:"Reconnects,omitempty"`
	Channels   int       `json:"Channels,omitempty"`
}

// Disk is a LUN, and the block device or the export that presents it.
type Disk struct {
	session.Info
	Device  string     `json:"Device"`
	Link    string     `json:"Link"`
	Export  string     `json:"Export"`
	Problem string     `json:"Problem"`
	Standby bool       `json:"Standby,omitempty"`
	Fault   string     `json:"Fault,omitempty"`
	Access  string     `json:"Access,omitempty"`
	IO      []IO       `json:"IO,omitempty"`
	Paths   []DiskPath `json:"Paths,omitempty"`

	OtherWWID string `json:"OtherWWID,omitempty"`
	Layout    Layout `json:"Layout,omitzero"`
}

// Layout says which requests suit a disk.
type Layout struct {
	PhysicalBlockSize int `json:"PhysicalBlockSize"`
	Alignment         int `json:"Alignment"`
	OptimalTransfer   int `json:"OptimalTransfer"`
}

// DiskPath is the condition of a disk on one path.
type DiskPath struct {
	Access  string `json:"Access,omitempty"`
	Fault   string `json:"Fault,omitempty"`
	Problem string `json:"Problem,omitempty"`
}

// IO counts a disk's completed requests on one path.
type IO struct {
	Reads      uint64        `json:"Reads"`
	Writes     uint64        `json:"Writes"`
	ReadBytes  uint64        `json:"ReadBytes"`
	WriteBytes uint64        `json:"WriteBytes"`
	ReadTime   time.Duration `json:"ReadTime"`
	WriteTime  time.Duration `json:"WriteTime"`
	Errors     uint64        `json:"Errors"`
}
