package daemon

import (
	"cmp"
	"context"
	"errors"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/driver"
	"github.com/srpinit/srpinit/internal/frontend/nbd/device"
	"github.com/srpinit/srpinit/internal/frontend/ublk"
)

// blockDevice is a device of either driver.
type blockDevice interface {
	Path() string
	// Err says why it is no longer served, if so.
	Err() error
	Leave()
	Remove() error
	Wait()
}

// pendingDevice is to a device what a [pendingExport] is to an export.
type pendingDevice func() (blockDevice, error)

// deviceFrontend presents disks as block devices, each with a link in /dev/disk/by-id.
type deviceFrontend struct {
	links *links
	open  func(ctx context.Context, m *managedSession, d *disk, takeOver bool) pendingDevice
}

func openNBD(_ context.Context, m *managedSession, d *disk, takeOver bool) pendingDevice {
	info := d.lun.Info()
	cfg := device.Config{
		Backend:     driver.Label(&m.record, info.Number),
		Export:      d.nbdExport,
		Pool:        m.pool,
		MaxTransfer: info.MaxTransfer,
		Patience:    m.cfg.Service.Recovery.Limit,
		Log:         m.log,
	}
	return func() (blockDevice, error) {
		if takeOver {
			return device.TakeOver(cfg)
		}
		return device.Create(cfg)
	}
}

func openUblk(ctx context.Context, m *managedSession, d *disk, takeOver bool) pendingDevice {
	info := d.lun.Info()
	cfg := ublk.Config{
		Backend:     driver.Label(&m.record, info.Number),
		Disk:        d.lun,
		Size:        info.Size,
		BlockSize:   info.BlockSize,
		MaxTransfer: info.MaxTransfer,
		Depth:       m.cfg.Session.QueueDepth * max(len(d.lun.Paths()), 1),
		Channels:    d.lun.Channels(),
		ReadOnly:    d.nbdExport.ReadOnly,
		Discard:     info.Discard,
		Pool:        m.pool,
		Log:         m.log,
	}
	if takeOver {
		taken, err := ublk.TakeOver(cfg)
		if errors.Is(err, ublk.ErrGone) {
			err = errGone
		}
		return func() (blockDevice, error) { return taken, err }
	}
	finish := ublk.Begin(ctx, cfg)
	return func() (blockDevice, error) {
		made, err := finish()
		if err != nil && made != nil { // it is being removed, and may have I/O that ends only with the session
			m.work.Go(made.Wait)
		}
		return made, err
	}
}

func (f deviceFrontend) export(ctx context.Context, m *managedSession, d *disk, how presentation) pendingExport {
	how.survey.Do(f.links.survey)
	device := f.open(ctx, m, d, how.takeOver)
	return func() (export, error) { return f.link(m, d, how, device) }
}

// link waits for a device, and gives it its links.
func (f deviceFrontend) link(m *managedSession, d *disk, how presentation, device pendingDevice) (export, error) {
	opened, err := device()
	info := d.lun.Info()
	if errors.Is(err, errGone) {
		for _, named := range underEachWWID(info, d.formerWWID) {
			f.links.dropOrphan(named.WWID)
		}
	}
	if err != nil {
		return nil, err
	}
	records, _ := how.records() // one that cannot be read gets no device
	others := m.otherRecordedDisks(records, info.Number)
	if err := f.links.add(info, d.formerWWID, opened.Path(), how.takeOver, others); err != nil {
		m.log.Warn().Err(err).Str("device", opened.Path()).Msg("the disk has no link")
	}
	return deviceExport{blockDevice: opened, links: f.links, wwid: info.WWID}, nil
}

// deviceExport is a block device and its link.
type deviceExport struct {
	blockDevice
	links *links
	wwid  string
}

func (e deviceExport) describe(d *backend.Disk) error {
	err := e.Err()
	if err != nil {
		// The name of a device that is no longer served may be another's by now.
		// If a ublk device still has it, logout and rescan must see whether that is in use.
		u, isUblk := e.blockDevice.(*ublk.Device)
		if !isUblk || !u.Stays() {
			return err
		}
	}
	d.Device = e.Path()
	d.Link = cmp.Or(e.links.of(e.wwid, e.Path()), e.links.of(d.OtherWWID, e.Path()))
	return err
}

func (e deviceExport) restore(context.Context) error { return nil }

func (e deviceExport) inUse() bool { return false }
func (e deviceExport) handOff()    { e.Leave() }
func (e deviceExport) wait()       { e.Wait() }

// remove takes the links away first, as the device's name may be reused at once.
func (e deviceExport) remove() error {
	linkErr := e.links.remove(e.wwid, e.Path())
	deviceErr := e.Remove()
	return errors.Join(linkErr, deviceErr)
}
