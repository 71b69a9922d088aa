package main

import (
	"cmp"
	"fmt"
	"io"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/bytesize"
	"github.com/srpinit/srpinit/internal/nbd"
)

// sessionsResult is the result of login, logout and status.
type sessionsResult struct {
	Sessions []sessionJSON `json:"sessions"`
	Failures []failureJSON `json:"failures"`
}

type sessionJSON struct {
	Address     string          `json:"address"`
	IOCGUID     string          `json:"ioc_guid"`
	IDExt       string          `json:"id_ext"`
	InitiatorID string          `json:"initiator_id"`
	TargetID    string          `json:"target_id"`
	QueueDepth  int             `json:"queue_depth"`
	Frontend    attach.Frontend `json:"frontend"`
	Path        string          `json:"path,omitempty"`
	Port        string          `json:"port,omitempty"`
	State       string          `json:"state"`
	Ours        bool            `json:"ours"`
	Reused      bool            `json:"reused,omitempty"`
	LUNs        []diskJSON      `json:"luns"`
}

type diskJSON struct {
	LUN       uint64 `json:"lun"`
	Size      int64  `json:"size"`
	BlockSize int    `json:"block_size"`
	WWID      string `json:"wwid"`
	Vendor    string `json:"vendor"`
	Product   string `json:"product"`
	ReadOnly  bool   `json:"read_only"`
	Device    string `json:"device,omitempty"`
	Export    string `json:"export,omitempty"`
	URI       string `json:"uri,omitempty"`
}

// describeSessions needs socket only for exports.
func describeSessions(attachments []attach.Attachment, failures []error, socket string) sessionsResult {
	r := sessionsResult{Sessions: []sessionJSON{}, Failures: describeFailures(failures)}
	for _, a := range attachments {
		s := sessionJSON{
			Address: a.Address, IOCGUID: a.IOCGUID.String(), IDExt: a.IDExt.String(), InitiatorID: a.Initiator, TargetID: a.Target,
			QueueDepth: a.QueueDepth, Frontend: a.Frontend, Path: a.Path, Port: a.Port, State: a.State, Ours: a.Ours, Reused: a.Reused,
			LUNs: []diskJSON{},
		}
		for _, d := range a.Disks {
			disk := diskJSON{
				LUN: d.Number, Size: d.Size, BlockSize: d.BlockSize, WWID: d.WWID, Vendor: d.Vendor, Product: d.Product,
				ReadOnly: d.ReadOnly, Device: d.Device, Export: d.Export,
			}
			if d.Export != "" {
				disk.URI = nbd.URI(d.Export, socket)
			}
			s.LUNs = append(s.LUNs, disk)
		}
		r.Sessions = append(r.Sessions, s)
	}
	return r
}

func (s sessionJSON) target() string {
	return fmt.Sprintf("%s (id_ext %s)", cmp.Or(s.Address, "controller "+s.IOCGUID), s.IDExt)
}

// initiator starts with a blank, unless the ID is unknown.
func (s sessionJSON) initiator() string {
	if s.InitiatorID == "" {
		return ""
	}
	return " as initiator " + s.InitiatorID
}

func (s sessionJSON) writeDisks(w io.Writer) {
	if len(s.LUNs) == 0 {
		fmt.Fprintln(w, "It has no disks.")
		return
	}
	last := "DEVICE"
	if s.Frontend == attach.Socket {
		last = "URI"
	}
	fmt.Fprintln(w, "LUN\tSIZE\tBLOCK\tMODE\tWWID\t"+last)
	for _, d := range s.LUNs {
		mode := "rw"
		if d.ReadOnly {
			mode = "ro"
		}
		fmt.Fprintf(w, "%d\t%s\t%d\t%s\t%s\t%s\n", d.LUN, bytesize.Format(d.Size), d.BlockSize, mode, cmp.Or(d.WWID, "-"), cmp.Or(d.Device, d.URI))
	}
}
