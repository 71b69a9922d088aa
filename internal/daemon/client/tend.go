package client

import (
	"context"
	"errors"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/wire"
)

// Our choices.
const (
	tendPeriod = 10 * time.Second
	// tendTime bounds one round.
	tendTime = 30 * time.Second
	// goneRounds is how many rounds in a row must find a LUN gone. An array may unmap one only to map it again.
	goneRounds = 3
)

// Tend does the client's half of the changes that the daemon notices by itself, until ctx ends. It gives the devices
// their LUNs' sizes and modes, and removes the unused disks of LUNs that have gone. The client must be Supervised.
func (b *Backend) Tend(ctx context.Context) {
	var tended map[diskName]tendedDisk
	for tick := time.Tick(tendPeriod); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		tended = b.tendOnce(ctx, tended)
	}
}

// diskName tells a disk from all others, and from those that it follows on its device.
type diskName struct {
	session, device, wwid string
	lun                   uint64
}

// tendedDisk is what the rounds so far have done about one disk.
type tendedDisk struct {
	// size is that of the LUN when its device was last adjusted.
	size int64
	// gone counts the rounds in a row that have found the LUN gone.
	gone int
	// warning is the last that was logged.
	warning string
}

// tendOnce runs one round. It takes the result of the round before, and returns its own.
func (b *Backend) tendOnce(ctx context.Context, last map[diskName]tendedDisk) map[diskName]tendedDisk {
	if !b.client.Dir.HasSessions() {
		return nil
	}
	round, cancel := context.WithTimeout(ctx, tendTime)
	defer cancel()
	attached, _ := b.client.List(round) // what keeps a session from the list is in the daemon's log
	tended := make(map[diskName]tendedDisk)
	for _, a := range attached {
		for _, d := range a.Disks {
			name := diskName{a.Name, d.Device, d.WWID, d.Number}
			t := last[name]
			err := b.tendDisk(round, a, d, &t)
			if err != nil && ctx.Err() == nil && err.Error() != t.warning {
				t.warning = err.Error()
				b.log.Warn().Str("path", a.Name).Uint64("lun", d.Number).Msg(wire.Line(t.warning))
			}
			tended[name] = t
		}
	}
	return tended
}

func (b *Backend) tendDisk(ctx context.Context, a backend.Attachment, d backend.Disk, t *tendedDisk) error {
	if d.Fault == backend.FaultGone && a.State == backend.Running {
		t.gone++
		t.size = 0 // the LUN may come back on a new device of the same name
		if t.gone < goneRounds {
			return nil
		}
		return b.prune(ctx, a, d)
	}
	t.gone = 0
	if !isAdjustable(a, d) || t.size == d.Size && b.hasModeOf(d) {
		return nil
	}
	behind, err := b.adjust(ctx, a.Frontend, d)
	if err != nil {
		return err
	}
	t.size = d.Size
	return behind
}

// prune removes the disk of a LUN that has gone, unless it is in use.
func (b *Backend) prune(ctx context.Context, a backend.Attachment, d backend.Disk) error {
	r := api.Request{Operation: api.OpPrune, Name: a.Name, LUNs: []uint64{d.Number}}
	if d.Device != "" {
		unlock, err := b.lockDevices(ctx, a)
		if err != nil {
			return err
		}
		defer unlock()
		defer b.unprotectRemoved(ctx, a)
		var claims blockdev.Claims
		defer claims.Release()
		err = b.claimUnused(&claims, d.Device)
		if errors.Is(err, blockdev.ErrHeld) {
			return nil // the daemon has logged the loss, and status shows it
		}
		if err != nil {
			return err
		}
		r.Unused = []string{d.Device}
	}
	_, err := b.client.callSession(ctx, r)
	return err
}
