// Package ioc finds I/O controllers and their services through device management.
// [Query] asks one port. An [Agent] scans and watches whole InfiniBand subnets.
package ioc

import (
	"context"
	"errors"
	"fmt"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/mad"
)

type (
	// Class is a controller's 16-bit io_class.
	Class = ib.IOClass
	// Extension is the 64-bit half of an SRP port ID that is not a GUID. It prints as 16 hex digits.
	Extension = srp.Extension
)

// The classes of SRP controllers: that of the standard, and that of its draft 10.
const (
	ClassSRP    Class = srp.ClassRev16
	ClassOldSRP Class = srp.ClassRev10
)

// ErrUnsupported says that a port answers, but has no device management.
var ErrUnsupported = errors.New("the host runs no device management, so it lists no SRP target")

// Controller is an I/O controller's profile. Its text is safe to print.
type Controller struct {
	// Slot counts from 1.
	Slot  int
	GUID  mad.GUID
	Name  string
	Class Class
	// MessageSize is the largest message, and QueueDepth the most messages, that it can receive.
	MessageSize, QueueDepth int
	Services                []Service
}

// Service is one service entry. Its text is safe to print.
type Service struct {
	Name string
	ID   connection.ServiceID
	// SRP says that the name is that of an SRP target port, whose id_ext is then IDExt.
	SRP   bool
	IDExt Extension
}

// parallelSlots is how many controllers are read at once.
// It is our choice: it hides the round trip without flooding a small device.
const parallelSlots = 16

// Query returns the controllers of the port at addr, in slot order. A controller that cannot be
// read hides no other: the rest are returned together with an error that names its slot.
func Query(ctx context.Context, mads *mad.Engine, addr mad.Addr) ([]Controller, error) {
	u := unit{mads, addr}
	var info ib.IOUnitInfo
	if err := u.get(ctx, ib.AttrIOUnitInfo, 0, info.Parse); err != nil {
		s, ok := errors.AsType[*mad.StatusError](err)
		if ok && (s.Status == ib.StatusBadAttribute || s.Status == ib.StatusBadMethod) {
			return nil, ErrUnsupported
		}
		return nil, err
	}
	return fanout.Collect(parallelSlots, info.Present, func(slot ib.Slot) (Controller, error) {
		c, err := u.controller(ctx, slot)
		if err != nil {
			return c, fmt.Errorf("slot %d: %w", slot, err)
		}
		return c, nil
	})
}

type unit struct {
	mads *mad.Engine
	addr mad.Addr
}

func (u unit) get(ctx context.Context, attribute mad.Attribute, modifier uint32, parse func([]byte) error) error {
	result, err := u.mads.Do(ctx, u.addr, mad.Message{
		Class: ib.ClassDM, Version: ib.VersionDM, Method: ib.MethodGet, Attribute: attribute, Modifier: modifier,
	})
	if err != nil {
		return err
	}
	return parse(result.Reply.Data[ib.ClassHeaderLen(ib.ClassDM):])
}

func (u unit) controller(ctx context.Context, slot ib.Slot) (Controller, error) {
	var p ib.IOControllerProfile
	if err := u.get(ctx, ib.AttrIOControllerProfile, uint32(slot), p.Parse); err != nil {
		return Controller{}, fmt.Errorf("profile: %w", err)
	}
	c := Controller{
		Slot: int(slot), GUID: p.GUID, Name: p.IDString, Class: p.IOClass,
		MessageSize: int(p.SendSize), QueueDepth: int(p.SendQueueDepth),
	}
	for first := 0; first < int(p.ServiceEntries); first += ib.EntriesPerQuery {
		count := min(ib.EntriesPerQuery, int(p.ServiceEntries)-first) // Linux refuses to go past its last
		entries := ib.EntryRange{Slot: slot, First: uint8(first), Last: uint8(first + count - 1)}
		err := u.get(ctx, ib.AttrServiceEntries, entries.Modifier(), func(b []byte) error {
			for i := range count {
				var e ib.ServiceEntry
				if err := e.Parse(b[i*ib.ServiceEntryLen:]); err != nil {
					return err
				}
				ext, _, ok := srp.ParseServiceName(e.Name)
				c.Services = append(c.Services, Service{Name: e.Name, ID: e.ID, SRP: ok, IDExt: ext})
			}
			return nil
		})
		if err != nil {
			return Controller{}, fmt.Errorf("service entries: %w", err)
		}
	}
	return c, nil
}
