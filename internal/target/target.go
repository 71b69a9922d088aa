// Package target is a small SRP target, for trials and tests. It serves files, reading and writing
// them on the transport's goroutine. It has ABORT TASK, LUN RESET and persistent reservations.
// Tests can also give its ports ALUA states, and make it behave as SCST or Linux's target does.
package target

import (
	"cmp"
	"errors"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/mad"
)

// DefaultPort is the RDMA-CM port that examples of Linux's target use. There is no standard one.
const DefaultPort = 5555

// Config describes a target. Everything after Log is for tests, and may be left zero.
type Config struct {
	// Port is the RDMA-CM port. Every service is also served over IB CM, by its ID.
	Port        uint16
	Controllers []Controller
	Emulate     Emulation
	Log         zerolog.Logger

	// Credits is the request limit granted at login.
	Credits int32
	// MessageSize is the largest IU that a login may ask for.
	MessageSize     uint32
	NoImmediateData bool
	// Vendor replaces that of the INQUIRY data.
	Vendor string

	// Screen sees each login first, and may refuse it.
	Screen func(*srp.LoginReq) *connection.RejectError
	// Intercept sees each IU first. If it takes one, it may answer or pass it to Execute.
	Intercept func(ch *Channel, iu []byte) (taken bool)
	// Delay says how long the disk holds a WRITE, WRITE SAME or UNMAP whose data has come.
	// That command takes effect even if its channel has closed.
	Delay func(*srp.Cmd) time.Duration
	// Amend may change a response before it is sent.
	Amend func(*srp.Cmd, *srp.Rsp)
}

// Controller is an I/O controller. A zero field of its profile describes this target truthfully.
type Controller struct {
	Slot     ib.Slot
	Profile  ib.IOControllerProfile
	Services []Service
}

// Service is a target port.
type Service struct {
	ID    ib.ServiceID
	IDExt srp.Extension
	// Name replaces the usual name in the service entry.
	Name string
	// Disks are the LUNs, from 0. A nil one leaves a gap.
	Disks []*Disk
	// PortGroup, unless it is 0, gives the port ALUA, in the group of that number. See [Disk.SetAccess].
	PortGroup uint16
	// RelativePort defaults to PortGroup. Two targets that serve a disk under one port ID must differ in either,
	// or a registration on one counts on both.
	RelativePort uint16
}

// Target serves on one endpoint, or on several.
type Target struct {
	cfg  Config
	slow sync.WaitGroup // flushes and delayed writes, which must not block the transport

	mu        sync.Mutex
	endpoints []*roce.Endpoint
	channels  map[*Channel]struct{}
}

// Serve starts a target, which owns endpoint from then on.
func Serve(endpoint *roce.Endpoint, cfg Config) *Target {
	const credits, messageSize = 128, 8276 // as Linux's target has
	cfg.Port = cmp.Or(cfg.Port, DefaultPort)
	cfg.Credits = cmp.Or(cfg.Credits, credits)
	cfg.MessageSize = cmp.Or(cfg.MessageSize, messageSize)
	t := &Target{cfg: cfg, channels: make(map[*Channel]struct{})}
	for _, c := range cfg.Controllers {
		for _, s := range c.Services {
			id, _ := c.portID(&s) // a port without an ID gets no login
			for _, d := range s.Disks {
				if d != nil {
					d.ports.add(s.port(id))
				}
			}
		}
	}
	t.Listen(endpoint)
	return t
}

// Listen serves the same ports at a further address, and owns endpoint from then on.
// So a plain login at one address closes the channels that have its port IDs at the other.
func (t *Target) Listen(endpoint *roce.Endpoint) {
	t.mu.Lock()
	t.endpoints = append(t.endpoints, endpoint)
	t.mu.Unlock()
	endpoint.MAD().Handle(ib.ClassDM, ib.MethodGet, func(from mad.Addr, m mad.Message) { t.manage(endpoint, from, m) })
	endpoint.CM().Listen(connection.PortService(t.cfg.Port), func(o *connection.Offer) {
		var req srp.LoginReqRDMA
		if err := req.Parse(o.Private); err == nil {
			t.login(o, (*srp.LoginReq)(&req), nil)
		}
	})
	for _, c := range t.cfg.Controllers {
		for _, s := range c.Services {
			endpoint.CM().Listen(s.ID, func(o *connection.Offer) {
				var req srp.LoginReq
				if err := req.Parse(o.Private); err == nil {
					t.login(o, &req, &s.ID)
				}
			})
		}
	}
}

// Close disconnects every initiator and waits for the target's work to end. The disks stay open.
func (t *Target) Close() error {
	defer t.slow.Wait()
	t.mu.Lock()
	endpoints := t.endpoints
	t.mu.Unlock()
	var errs []error
	for _, endpoint := range endpoints {
		errs = append(errs, endpoint.Close())
	}
	return errors.Join(errs...)
}

// Channels returns how many channels are open.
func (t *Target) Channels() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.channels)
}

func (c *Controller) class() ib.IOClass { return cmp.Or(c.Profile.IOClass, srp.ClassRev16) }

func (c *Controller) portID(s *Service) (id srp.PortID, ok bool) {
	return srp.NewPortID(c.class(), s.IDExt, c.Profile.GUID)
}
