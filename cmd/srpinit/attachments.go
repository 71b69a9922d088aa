package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/frontend/nbd"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/bytesize"
	"github.com/srpinit/srpinit/internal/wire"
)

// sessionsResult is the result of login, logout, status and rescan.
type sessionsResult struct {
	Sessions []sessionJSON `json:"sessions"`
	Failures []failureJSON `json:"failures"`
}

type sessionJSON struct {
	Address     string           `json:"address"`
	IOCGUID     string           `json:"ioc_guid"`
	IDExt       string           `json:"id_ext"`
	InitiatorID string           `json:"initiator_id"`
	TargetID    string           `json:"target_id"`
	QueueDepth  int              `json:"queue_depth"`
	Channels    int              `json:"channels,omitempty"`
	Frontend    backend.Frontend `json:"frontend"`
	Path        string           `json:"path,omitempty"`
	Port        string           `json:"port,omitempty"`
	State       string           `json:"state"`
	Reason      string           `json:"reason,omitempty"`
	Addresses   []string         `json:"addresses,omitempty"`
	Awaited     []string         `json:"awaited,omitempty"`
	Reconnects  uint64           `json:"reconnects"`
	Retries     uint64           `json:"retries"`
	MAD         *countersJSON    `json:"mad,omitempty"`
	Ours        bool             `json:"ours"`
	Reused      bool             `json:"reused,omitempty"`
	LUNs        []diskJSON       `json:"luns"`
}

type countersJSON struct {
	Sent     uint64 `json:"sent"`
	Retried  uint64 `json:"retried"`
	TimedOut uint64 `json:"timed_out"`
	Dropped  uint64 `json:"dropped"`
	Queued   uint64 `json:"queued"`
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
	Link      string `json:"link,omitempty"`
	Problem   string `json:"problem,omitempty"`
	Export    string `json:"export,omitempty"`
	URI       string `json:"uri,omitempty"`

	OtherWWID         string `json:"other_wwid,omitempty"`
	PhysicalBlockSize int    `json:"physical_block_size,omitempty"`
	Alignment         int    `json:"alignment,omitempty"`
	OptimalTransfer   int    `json:"optimal_transfer,omitempty"`

	fault backend.Fault
}

func describeSessions(attachments []backend.Attachment, failures []error) sessionsResult {
	r := sessionsResult{Sessions: []sessionJSON{}, Failures: describeFailures(failures)}
	for _, a := range attachments {
		s := sessionJSON{
			Address: a.Address, IOCGUID: a.IOCGUID.String(), IDExt: a.IDExt.String(), InitiatorID: a.Initiator,
			TargetID:   a.Target,
			QueueDepth: a.QueueDepth, Frontend: a.Frontend, Path: a.Name, Port: a.Port, State: a.State, Ours: a.Ours,
			Reused: a.Reused, Awaited: a.Awaited,
			Channels: a.Channels, Reason: a.Reason, Reconnects: a.Reconnects, Retries: a.Retries,
			MAD: (*countersJSON)(a.Counters), LUNs: []diskJSON{},
		}
		for _, p := range a.Paths {
			s.Addresses = append(s.Addresses, p.Address)
		}
		for _, d := range a.Disks {
			disk := diskJSON{
				LUN: d.Number, Size: d.Size, BlockSize: d.BlockSize, WWID: d.WWID, Vendor: d.Vendor, Product: d.Product,
				ReadOnly: d.ReadOnly, Device: d.Device, Link: d.Link, Problem: d.Problem, Export: d.Export,
				PhysicalBlockSize: d.Layout.PhysicalBlockSize, Alignment: d.Layout.Alignment,
				OptimalTransfer: d.Layout.OptimalTransfer, OtherWWID: d.OtherWWID, fault: d.Fault,
			}
			if d.Export != "" {
				disk.URI = nbd.URI(d.Export, a.Socket)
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

// summary returns what is known of a session besides its disks, a sentence a line.
func (s sessionJSON) summary() []string {
	owner := ""
	if !s.Ours {
		owner = ", made by another program"
	}
	lines := []string{
		fmt.Sprintf("%s on %s is %s: %s%s%s.", s.Path, s.Port, s.State, s.target(), s.initiator(), owner),
		fmt.Sprintf("Queue depth %d, reconnects %d, retries %d.", s.QueueDepth, s.Reconnects, s.Retries),
	}
	if s.Channels > 0 {
		lines = append(lines, fmt.Sprintf("Channels: %d.", s.Channels))
	}
	if len(s.Addresses) > 1 {
		var ports []string // several local ports may lead to one
		for _, address := range s.Addresses {
			if !slices.Contains(ports, address) {
				ports = append(ports, address)
			}
		}
		lines = append(lines, fmt.Sprintf("Its paths lead to %s.", strings.Join(ports, ", ")))
	}
	if s.Reason != "" {
		lines = append(lines, fmt.Sprintf("Reason: %s.", wire.Line(s.Reason)))
	}
	return lines
}

func (s sessionJSON) writeDisks(w io.Writer) {
	if len(s.LUNs) == 0 {
		fmt.Fprintln(w, "It has no disks.")
		return
	}
	last := "DEVICE"
	if s.Frontend == backend.Socket {
		last = "URI"
	}
	fmt.Fprintln(w, "LUN\tSIZE\tBLOCK\tMODE\tWWID\t"+last)
	for _, d := range s.LUNs {
		mode := "rw"
		if d.ReadOnly {
			mode = "ro"
		}
		fmt.Fprintf(w, "%d\t%s\t%d\t%s\t%s\t%s\n", d.LUN, bytesize.Format(d.Size), d.BlockSize, mode, cmp.Or(d.WWID, "-"),
			cmp.Or(d.Device, d.URI, "-"))
	}
	for _, d := range s.LUNs {
		switch {
		case backend.Disk{Problem: d.Problem}.Unfenced():
			fmt.Fprintf(w, "LUN %d fails writes: %s.\n", d.LUN, wire.Printable(d.Problem))
		case d.fault == backend.FaultWriteLost:
			fmt.Fprintf(w, "LUN %d fails flushes: %s.\n", d.LUN, wire.Line(d.Problem))
		case d.Problem != "":
			fmt.Fprintf(w, "LUN %d fails all I/O: %s.\n", d.LUN, wire.Line(d.Problem))
		}
	}
}

// choose returns the sessions that args name, or all if there are none. Bad usage is err, before anything is changed.
func (a *app) choose(
	ctx context.Context, host *attach.Host, args []string, o resolve.Options,
) (chosen []backend.Attachment, failures []error, err error) {
	all, err := host.Attached(ctx)
	if err != nil {
		failures = append(failures, listError{err})
	}
	unanswered := errcode.Of(err) == errcode.TimedOut // then a session that is not listed may be attached all the same
	all = slices.DeleteFunc(all, func(s backend.Attachment) bool { return !s.HasIDExt(o.IDExt) })
	if len(args) == 0 {
		return all, failures, nil
	}
	for _, what := range args {
		var found []backend.Attachment
		if e, named := a.cfg.Entry(what); named {
			found, err = host.FindEntry(ctx, all, e)
			if slices.ContainsFunc(all, func(s backend.Attachment) bool { return s.Name == what }) &&
				(len(found) != 1 || found[0].Name != what) {
				err = badInput(fmt.Errorf("%s names both a target of the config file and another path", what),
					"Name an address or a device.")
			}
		} else {
			found, err = host.Find(ctx, all, what)
		}
		if errcode.Of(err) == errcode.BadInput {
			return nil, nil, err
		} else if err != nil && (!unanswered || errcode.Of(err) != errcode.NotFound) {
			failures = append(failures, err)
		}
		for _, s := range found {
			if !slices.ContainsFunc(chosen, func(c backend.Attachment) bool { return c.Name == s.Name }) {
				chosen = append(chosen, s)
			}
		}
	}
	return chosen, failures, nil
}

// listError is a failure to list all sessions.
type listError struct{ error }

func (e listError) Unwrap() error { return e.error }

// relist replaces a failure to list the sessions with the result of a new attempt.
// A logout may have removed the session that caused it.
func relist(ctx context.Context, host *attach.Host, failures []error) []error {
	i := slices.IndexFunc(failures, func(err error) bool { return errors.As(err, new(listError)) })
	if i < 0 {
		return failures
	}
	_, failures[i] = host.Attached(ctx)
	return slices.DeleteFunc(failures, func(err error) bool { return err == nil })
}
