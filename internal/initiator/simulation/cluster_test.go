package simulation

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/reservation"
	"github.com/srpinit/srpinit/internal/reservation/ondisk"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
)

const hostKey, rivalKey scsi.ReservationKey = 0xa, 0xb

var clusterFaults = slices.Concat(faults, []fault{
	{"the other host registers again", 5, func(s *schedule, _ int) { s.rival.register() }},
	{"an operator registers again", 3, func(s *schedule, _ int) {
		_ = s.host.request(reservation.Register) // it must refuse if the host is fenced, and may if a path fails
	}},
	{"the other host preempts", 4, func(s *schedule, _ int) { s.rival.preempt(oneIn(s.random, 2)) }},
	{"the other host preempts while the host is cut off and dead", 2, func(s *schedule, _ int) {
		s.cutAll(0)
		s.restart(true)
		s.rival.preempt(oneIn(s.random, 2))
	}},
	{"the other host preempts between two commands of a registration", 6, (*schedule).preemptUnderRegistration},
})

// rival is a second host of the cluster. It has a port of its own, which never fails, and none of the code under test.
type rival struct {
	*world
	conn      *login.Conn
	responses chan srp.Rsp
}

func newRival(w *world) *rival {
	const port = 9
	cfg := target.Config{Emulate: w.emulate, Controllers: testbed.Controllers(w.stored.Disk)}
	cfg.Controllers[0].Services[0].RelativePort = port
	served := target.Serve(w.bed.Endpoint(testbed.PortIP(port), roce.Config{}), cfg)
	w.t.Cleanup(func() { check.NoError(w.t, served.Close()) })
	identity := login.Identity{GUID: testbed.Identity.GUID + 1}
	conn, err := login.Dial(w.sound, w.bed.Initiator.CM(), identity, testbed.PortEntry(port), login.Config{})
	check.NoError(w.t, err)
	r := &rival{world: w, conn: conn, responses: make(chan srp.Rsp, 1)}
	conn.Receive(func(iu []byte) {
		var rsp srp.Rsp
		if err := rsp.Parse(bytes.Clone(iu)); err == nil {
			r.responses <- rsp
		}
	})
	r.register()
	return r
}

// send repeats a command after each unit attention.
func (r *rival) send(action uint8, list scsi.ReserveParameters) {
	region, err := r.conn.Register(list.Append(nil), connection.RemoteRead)
	check.NoError(r.t, err)
	cmd := srp.Cmd{
		CDB: scsi.ReserveOut(action, reservation.DefaultType), Out: true,
		Format: srp.FormatDirect, Buffers: []ib.RETH{ib.RETH(region)},
	}
	for {
		check.NoError(r.t, r.conn.Send(cmd.Append(nil), nil))
		rsp := <-r.responses
		var sense scsi.Sense
		if sense.Parse(rsp.Sense) != nil || sense.Key != scsi.UnitAttention {
			check.Equal(r.t, rsp.Status, scsi.Good)
			return
		}
	}
}

// register raises the generation, and changes nothing else.
func (r *rival) register() {
	r.send(scsi.ActionRegisterAndIgnore, scsi.ReserveParameters{ActionKey: rivalKey})
}

// preempt fences the host, once.
func (r *rival) preempt(abort bool) {
	if r.preempted.Swap(true) {
		return
	}
	action := uint8(scsi.ActionPreempt)
	if abort {
		action = scsi.ActionPreemptAndAbort
	}
	r.send(action, scsi.ReserveParameters{Key: rivalKey, ActionKey: hostKey})
	r.model.fence()
	r.counts.preemptions.Add(1)
	r.log.event("  the host is fenced")
}

// preemptUnderRegistration brings the paths back, and holds the host's next registration up until it is fenced.
// The host has then just seen its key.
func (s *schedule) preemptUnderRegistration(int) {
	caught := make(chan *command, 1)
	s.array.setTrap(func(c *command) (sprung, taken bool) {
		sprung = c.CDB.Opcode() == scsi.OpReserveOut && c.CDB.ServiceAction() == scsi.ActionRegisterAndIgnore
		if sprung {
			caught <- c
		}
		return sprung, sprung
	})
	s.net.mendAll()
	select {
	case c := <-caught:
		s.rival.preempt(false)
		c.ch.Execute(c.iu)
	case <-time.After(6 * time.Second):
		s.array.clearTraps()
	}
}

// losePassThrough cuts the port of a pass-through write until the call has ended, with an unknown outcome.
// The random faults seldom do that in a cluster, where a fenced host writes no more.
// No worker may be running, so that the trap can catch no other write.
func (s *schedule) losePassThrough() {
	s.log.event("lose the answer to a pass-through write")
	var severed []int // under the array's lock
	s.holdWrite(func(c *command) {
		for path := range s.Paths {
			if s.portOf(path) == c.port {
				s.net.set(path, cut)
				severed = append(severed, path)
			}
		}
	})
	s.startWorkers(func(_ context.Context, w *worker) {
		if w.id == 0 {
			w.passThrough(w.alignedSpan())
		}
	})
	s.awaitIdle()
	s.array.clearTraps()
	for _, path := range severed {
		s.net.set(path, nil)
	}
}

// request does what `srpinit reservation` does.
func (h *host) request(action reservation.Action) error {
	ctx, cancel := context.WithTimeout(h.alive, 5*time.Second)
	defer cancel()
	_, err := h.reservation.Run(ctx, reservation.Request{Action: action, Key: hostKey})
	h.log.event("  %s: %v", action, err)
	return err
}

// activateRegisteredPorts ends a wait that is right. A path must stay unregistered while nothing shows that the host
// is not fenced, even if it is the only active one. A registration whose answer was lost keeps such paths out of use
// too. The target then makes all ports active.
func (s *schedule) activateRegisteredPorts() {
	if !s.cluster || s.ALUA != implicit {
		return
	}
	select {
	case <-s.idle:
		return
	case <-time.After(patience / 2):
	}
	unproven := func(p *disk.Path) bool {
		problem := fmt.Sprint(p.Status().Problem)
		return strings.Contains(problem, "no registered path is up") || strings.Contains(problem, "was cut short")
	}
	if !slices.ContainsFunc(s.host.disk.Paths(), unproven) {
		return
	}
	s.log.event("all ports become active")
	for path := range s.Paths {
		s.stored.SetAccess(s.array.group(s.portOf(path)), scsi.AccessOptimized)
	}
	s.noteService()
}

// checkKeys fails if a fenced host has kept a registration.
func (s *schedule) checkKeys() {
	if s.preempted.Load() && slices.Contains(s.stored.Keys(), hostKey) {
		s.fail(fmt.Errorf("%w: the disk has the keys %x", errNotFenced, s.stored.Keys()))
	}
}

func (h *host) guardRegistration() {
	h.reservation = ondisk.New(h.disk, reservation.StoreIn(h.runDir), func(p *disk.Path) reservation.Path {
		i := h.indexOf(p.Nexus())
		return reservation.Path{Name: fmt.Sprint(i), Unit: fmt.Sprint(h.entry(i).IDExt), Address: testbed.PortIP(i).String()}
	})
	if h.blindRegistration {
		h.disk.SetPrepare(registerBlindly)
	}
}

func registerBlindly(ctx context.Context, p *disk.Path) error {
	cdb, list := scsi.ReserveOut(scsi.ActionRegisterAndIgnore, 0), scsi.ReserveParameters{ActionKey: hostKey}
	_, err := p.Do(ctx, disk.Command{CDB: cdb[:], Out: list.Append(nil)})
	return err
}
