// Package ondisk applies package reservation to the disks of userspace sessions.
package ondisk

import (
	"context"
	"errors"

	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/reservation"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

var errOlderChannel = errors.New("an older channel may have this host's registration")

// NameFunc returns a path with only its Name, Unit and Address.
type NameFunc func(*disk.Path) reservation.Path

// Disk is a disk and the store of its registration. It is safe for concurrent use.
type Disk struct {
	disk  *disk.Disk
	store reservation.Store
	name  NameFunc
}

// New makes each login of d's paths pass [reservation.Store.Admit]. The first call for d must precede its first path.
// Further calls return an equal value.
func New(d *disk.Disk, store reservation.Store, name NameFunc) *Disk {
	guarded := &Disk{disk: d, store: store, name: name}
	d.SetPrepare(guarded.admit)
	d.SetKeys(guarded.keyOn)
	return guarded
}

func (d *Disk) admit(ctx context.Context, p *disk.Path) error {
	if d.store.Registered(d.reservable()) {
		d.disk.SetRegistered(true)
	}
	return d.store.Admit(ctx, d.reservable(), d.name(p).ID())
}

func (d *Disk) keyOn(p *disk.Path) scsi.ReservationKey {
	return d.store.KeyOn(d.reservable(), d.name(p).ID())
}

// Run is [reservation.Store.Run].
func (d *Disk) Run(ctx context.Context, r reservation.Request) (reservation.Status, error) {
	if r.Action == reservation.Show {
		return d.store.Run(ctx, d.reservable(), r)
	}
	d.disk.SetRegistered(true)
	status, err := d.store.Run(ctx, d.reservable(), r)
	d.disk.SetRegistered(d.store.Registered(d.reservable()))
	// A path that the request could not register must leave, and one that it has registered may come back.
	for _, p := range d.disk.Paths() {
		if !p.Status().Prepared || d.store.LeftOut(d.reservable(), d.name(p).ID()) {
			p.PrepareAgain()
		}
	}
	return status, err
}

func (d *Disk) reservable() reservation.Disk {
	return reservation.Disk{WWID: d.disk.Info().WWID, Paths: d.paths}
}

func (d *Disk) paths() (paths []reservation.Path) {
	for _, p := range d.disk.Paths() {
		named := d.name(p)
		named.Up, named.InUse = p.Reservable(), p.Status().Prepared
		named.Send = func(ctx context.Context, cdb scsi.CDB, out []byte) (reservation.Reply, error) {
			return send(ctx, p, cdb, out)
		}
		named.EvictOlder = func() {
			if link := p.Nexus().Link(); link != nil {
				link.EvictOlder(errOlderChannel)
			}
		}
		paths = append(paths, named)
	}
	return paths
}

func send(ctx context.Context, p *disk.Path, cdb scsi.CDB, out []byte) (reservation.Reply, error) {
	c := disk.Command{CDB: cdb[:], Out: out}
	if out == nil {
		c.In = make([]byte, cdb.AllocationLen())
	}
	result, err := p.DoReservation(ctx, c)
	if errors.Is(err, disk.ErrPathDown) {
		err = reservation.ErrNotSent
	}
	reply := reservation.Reply{Status: scsi.Status(result.Status)}
	_ = reply.Sense.Parse(result.Sense) // most replies have none
	reply.Data = c.In[:len(c.In)-min(max(result.Residual, 0), len(c.In))]
	return reply, err
}
