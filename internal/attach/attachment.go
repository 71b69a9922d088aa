package attach

import (
	"github.com/srpinit/srpinit/internal/ibsrp"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/session"
)

// Frontend is a way to offer a session's LUNs.
type Frontend string

// The frontends.
const (
	// Auto is the kernel's on a port that the kernel owns.
	Auto   Frontend = "auto"
	Kernel Frontend = "kernel"
	Socket Frontend = "socket"
)

// Running is the state of a session that carries I/O.
const Running = ibsrp.Running

// Attachment is a session and its disks, on either data path. What is not known of it is empty.
type Attachment struct {
	Frontend Frontend
	// Path is the name by which to log out, and Port that of the local port.
	Path, Port        string
	Address           string
	IOCGUID           mad.GUID
	IDExt             ioc.Extension
	Initiator, Target string
	State             string
	QueueDepth        int
	Disks             []Disk
	// Ours says that srpinit made the session, and Reused that it was there before this login.
	Ours, Reused bool

	kernel ibsrp.Session
}

// Disk is a LUN, and the block device or the export that it has become.
type Disk struct {
	session.Info
	Device, Export string
}

func kernelAttachment(s ibsrp.Session, disks []ibsrp.Disk) Attachment {
	a := Attachment{
		Frontend: Kernel, Path: s.Name, Port: s.Port.String(), Address: s.Address(), IOCGUID: s.IOCGUID, IDExt: s.IDExt,
		Initiator: s.Initiator, Target: s.Target, State: s.State, QueueDepth: s.QueueDepth, Ours: s.Ours(), kernel: s,
	}
	for _, d := range disks {
		a.Disks = append(a.Disks, Disk{Info: d.Info, Device: d.Device})
	}
	return a
}

// Attached returns the sessions that outlive a command, whoever made them, on the local ports that --via allows.
func (h *Host) Attached() (attachments []Attachment, err error) {
	sessions, err := h.driver.Sessions()
	for _, s := range sessions {
		if h.allows(s.Port) {
			disks, _ := h.driver.Disks(s)
			attachments = append(attachments, kernelAttachment(s, disks))
		}
	}
	return attachments, err
}
