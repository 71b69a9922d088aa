package daemon

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/reservation"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

const ownKey, rivalKey scsi.ReservationKey = 0xa, 0xb

// member is a host of a cluster, and its session.
type member struct {
	*harness
	backend.Attachment
}

// cluster is two hosts and a disk. The first host has two ports, and holds the reservation.
// It has registered while its second port was drained, as that still is.
type cluster struct {
	own, rival member
	array      *array
	ports      [2]string
}

func newCluster(t *testing.T, kind target.Emulation, held scsi.ReservationType) *cluster {
	c := &cluster{own: member{harness: newHarness(t)}, rival: member{harness: newHarness(t)}}
	c.rival.client.Settings = append(c.rival.client.Settings, "initiator_guid=b")
	c.own.client.Settings = append(c.own.client.Settings, "channels=2")
	c.array = c.own.newArray(1, target.Config{Emulate: kind})
	for i := range c.ports {
		controller := c.array.cfg.Controllers[0]
		controller.Services = slices.Clone(controller.Services)
		controller.Services[0].PortGroup = uint16(i + 1)
		c.array.cfg.Controllers = []target.Controller{controller}
		c.ports[i] = c.own.addPort(c.array)
		c.own.Attachment = c.own.login(c.ports[i])
	}
	t.Cleanup(c.rival.stop) // before the target
	c.rival.Attachment = c.rival.login(c.ports[0])
	c.own.leave(c.ports[1])
	c.own.must(reservation.Request{Action: reservation.Register, Key: ownKey})
	c.own.must(reservation.Request{Action: reservation.Reserve, Type: held})
	c.rival.must(reservation.Request{Action: reservation.Register, Key: rivalKey})
	return c
}

// leave takes the host off these ports, and lets it back on the others.
func (m member) leave(ports ...string) {
	m.drainPorts(ports...)
	_, err := m.client.ForceDrains(m.context(), m.Name)
	check.NoError(m.t, err)
}

func (m member) try(r reservation.Request) (reservation.Status, error) {
	return m.client.Reservation(m.context(), m.Name, m.Disks[0], r)
}

func (m member) must(r reservation.Request) reservation.Status {
	m.t.Helper()
	status, err := m.try(r)
	check.NoError(m.t, err)
	return status
}

// await waits until both paths are up, and in a state.
func (m member) await(want reservation.Registration) reservation.Status {
	m.t.Helper()
	for began := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		status, err := m.try(reservation.Request{Action: reservation.Show})
		differs := func(p reservation.PathStatus) bool { return !p.Up || p.Registration != want }
		if err == nil && !slices.ContainsFunc(status.Paths, differs) {
			return status
		}
		check.That(m.t, time.Since(began) < waitLimit, "got %+v and %v, want all paths %s", status, err, want)
	}
}

// writes reports whether a write works, and checks that the disk agrees.
func (c *cluster) writes(m member) bool {
	m.t.Helper()
	data, client := testbed.Random(512), m.connect(m.Disks[0])
	binary.BigEndian.PutUint64(data, uint64(time.Now().UnixNano()))
	defer client.conn.Close()
	client.request(nbdWrite, len(data))
	client.send(data)
	worked := binary.BigEndian.Uint32(client.receive(16)[4:]) == 0
	check.Equal(m.t, slices.Equal(c.array.contents()[:512], data), worked)
	return worked
}

func onEachTarget(t *testing.T, test func(*testing.T, *cluster)) {
	for name, kind := range map[string]target.Emulation{"LIO": target.LIO, "SCST": target.SCST} {
		// Under the second, Linux's target does not even tell an unregistered path the disk's size.
		for _, held := range []scsi.ReservationType{reservation.DefaultType, scsi.ExclusiveAccessRegistrantsOnly} {
			t.Run(fmt.Sprint(name, "/", held), func(t *testing.T) { test(t, newCluster(t, kind, held)) })
		}
	}
}

func TestAReturningPathIsRegisteredAndCarriesWrites(t *testing.T) {
	onEachTarget(t, func(t *testing.T, c *cluster) {
		c.own.leave()
		check.Equal(t, fmt.Sprint(c.own.await(reservation.Registered).Keys), "[10 10 11]")
		c.own.leave(c.ports[0])
		check.That(t, c.writes(c.own), "the second path cannot write")

		// The path that holds the reservation is down.
		check.Equal(t, c.own.must(reservation.Request{Action: reservation.Release}).Type, 0)
		c.own.leave()
		c.own.await(reservation.Registered)
		c.own.leave(c.ports[1])
		check.Equal(t, fmt.Sprint(c.own.must(reservation.Request{Action: reservation.Unregister}).Keys), "[11]")
	})
}

func TestAHostThatIsFencedWhileAwayStaysFenced(t *testing.T) {
	onEachTarget(t, func(t *testing.T, c *cluster) {
		check.That(t, c.writes(c.own), "the holder cannot write")
		c.own.leave(c.ports[:]...)
		c.own.stop()
		c.rival.must(reservation.Request{Action: reservation.Preempt, Victim: ownKey, Abort: true})
		c.own.drainPorts()
		c.own.start()

		check.That(t, c.own.await(reservation.Unregistered).Fenced, "it does not know")
		check.That(t, !c.writes(c.own) && c.writes(c.rival), "the wrong host can write")
		_, err := c.own.try(reservation.Request{Action: reservation.Register, Key: ownKey})
		check.ErrorHas(t, err, "has been removed")
		check.Equal(t, fmt.Sprint(c.rival.must(reservation.Request{Action: reservation.Show}).Keys), "[11]")

		c.own.must(reservation.Request{Action: reservation.Register, Force: true})
		c.own.await(reservation.Registered)
		check.That(t, c.writes(c.own), "it cannot write after its return")
	})
}

// The rival has registered since this host has, so only the first path can show that the host is not fenced.
func TestAReturningPathWaitsForARegisteredOne(t *testing.T) {
	onEachTarget(t, func(t *testing.T, c *cluster) {
		before := c.rival.must(reservation.Request{Action: reservation.Show}).Generation
		c.own.leave(c.ports[:]...)
		c.own.leave(c.ports[0])
		for began := time.Now(); ; time.Sleep(10 * time.Millisecond) {
			_, err := c.own.try(reservation.Request{Action: reservation.Register})
			if strings.Contains(fmt.Sprint(err), "registrations have changed") {
				break
			}
			check.That(t, err != nil && time.Since(began) < waitLimit, "got %v, want a refusal", err)
		}
		check.Equal(t, c.rival.must(reservation.Request{Action: reservation.Show}).Generation, before)
		c.own.leave()
		check.Equal(t, fmt.Sprint(c.own.await(reservation.Registered).Keys), "[10 10 11]")
	})
}
