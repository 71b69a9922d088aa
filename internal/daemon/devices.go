package daemon

import (
	"context"
	"errors"

	"github.com/srpinit/srpinit/internal/attach"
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

// devices is a frontend that makes block devices.
type devices struct {
	links *links
	open  func(ctx context.Context, k *kept, d *disk, takeOver bool) (blockDevice, error)
}

func openNBD(_ context.Context, k *kept, d *disk, takeOver bool) (blockDevice, error) {
	info := d.lun.Info()
	cfg := device.Config{
		Backend: driver.Label(&k.record, info.Number), Export: d.export, Pool: k.pool, MaxTransfer: info.MaxTransfer,
		Patience: k.cfg.Service.Recovery.Limit, Log: k.log,
	}
	if takeOver {
		return device.TakeOver(cfg)
	}
	return device.Create(cfg)
}

func openUblk(ctx context.Context, k *kept, d *disk, takeOver bool) (blockDevice, error) {
	info := d.lun.Info()
	cfg := ublk.Config{
		Backend: driver.Label(&k.record, info.Number), Disk: d.lun, Size: info.Size, BlockSize: info.BlockSize, MaxTransfer: info.MaxTransfer,
		Depth: k.cfg.Session.QueueDepth, ReadOnly: d.export.ReadOnly, Discard: info.Discard, Pool: k.pool, Log: k.log,
	}
	if takeOver {
		taken, err := ublk.TakeOver(cfg)
		if errors.Is(err, ublk.ErrGone) {
			err = errGone
		}
		return taken, err
	}
	made, err := ublk.Create(ctx, cfg)
	if err != nil && made != nil {
		k.work.Go(made.Wait)
	}
	return made, err
}

type exposedDevice struct {
	blockDevice
	links *links
	wwid  string
}

func (f devices) expose(ctx context.Context, k *kept, d *disk, takeOver bool) (_ exposure, err error) {
	e := exposedDevice{links: f.links, wwid: d.lun.Info().WWID}
	if e.blockDevice, err = f.open(ctx, k, d, takeOver); err != nil {
		if errors.Is(err, errGone) {
			f.links.dropOrphan(d.lun.Info().WWID)
		}
		return nil, err
	}
	if err = f.links.add(d.lun.Info(), e.Path(), takeOver); err != nil {
		k.log.Warn().Err(err).Str("device", e.Path()).Msg("the disk has no link")
	}
	return e, nil
}

func (e exposedDevice) describe(d *attach.Disk) {
	if err := e.Err(); err != nil {
		d.Problem = err.Error()
		// Its name may be another's by now. If not, logout and rescan must see whether it is in use.
		if left, ok := e.blockDevice.(*ublk.Device); !ok || !left.Stays() {
			return
		}
	}
	d.Device, d.Link = e.Path(), e.links.of(e.wwid, e.Path())
}

func (e exposedDevice) inUse() bool { return false }
func (e exposedDevice) leave()      { e.Leave() }
func (e exposedDevice) wait()       { e.Wait() }

// remove takes the link away first, as the device's name may be reused at once.
func (e exposedDevice) remove() error {
	return errors.Join(e.links.remove(e.wwid, e.Path()), e.Remove())
}
