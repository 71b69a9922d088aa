// Package target is a small SRP target, for trials and tests. It serves files, reading and writing
// them on the transport's goroutine. It has ABORT TASK, LUN RESET and persistent reservations.
// Tests can also give its ports ALUA states, and make it behave as SCST does.
package target

import (
	"cmp"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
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
	// Delay says how long the disk holds a WRITE whose data has come. That write lands even if its channel has closed.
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
	// PortGroup, unless it is 0, gives the port implicit ALUA, in the group of that number. See [Disk.SetAccess].
	PortGroup uint16
}

// Target serves on one endpoint.
type Target struct {
	cfg      Config
	endpoint *roce.Endpoint
	slow     sync.WaitGroup // flushes and delayed writes, which must not block the transport

	mu       sync.Mutex
	channels map[*Channel]struct{}
}

// Serve starts a target, which owns endpoint from then on.
func Serve(endpoint *roce.Endpoint, cfg Config) *Target {
	const credits, messageSize = 128, 8276 // as Linux's target has
	cfg.Port = cmp.Or(cfg.Port, DefaultPort)
	cfg.Credits = cmp.Or(cfg.Credits, credits)
	cfg.MessageSize = cmp.Or(cfg.MessageSize, messageSize)
	t := &Target{cfg: cfg, endpoint: endpoint, channels: make(map[*Channel]struct{})}

	endpoint.MAD().Handle(ib.ClassDM, ib.MethodGet, t.manage)
	endpoint.CM().Listen(connection.PortService(cfg.Port), func(o *connection.Offer) {
		var req srp.LoginReqRDMA
		if err := req.Parse(o.Private); err == nil {
			t.login(o, (*srp.LoginReq)(&req), nil)
		}
	})
	for _, c := range cfg.Controllers {
		for _, s := range c.Services {
			s.joinPortGroup()
			endpoint.CM().Listen(s.ID, func(o *connection.Offer) {
				var req srp.LoginReq
				if err := req.Parse(o.Private); err == nil {
					t.login(o, &req, &s.ID)
				}
			})
		}
	}
	return t
}

// Close disconnects every initiator and waits for the target's work to end. The disks stay open.
func (t *Target) Close() error {
	defer t.slow.Wait()
	return t.endpoint.Close()
}

// Channels returns how many channels are open.
func (t *Target) Channels() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.channels)
}

func (c *Controller) class() ib.IOClass { return cmp.Or(c.Profile.IOClass, srp.ClassRev16) }
