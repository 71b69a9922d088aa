package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"sync"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/nbd/device"
	"github.com/srpinit/srpinit/internal/sysfs"
)

// frontend offers disks to the machine.
type frontend interface {
	// expose makes a new offer, or with takeOver renews a predecessor's. If that is gone, the error is errGone.
	expose(ctx context.Context, k *kept, d *disk, takeOver bool) (exposure, error)
}

var errGone = device.ErrGone

// exposure is one disk's offer.
type exposure interface {
	// describe fills in how to reach it.
	describe(*attach.Disk)
	// inUse reports whether it has users that only the service can see.
	inUse() bool
	// leave stops answering, and leaves the rest for a successor. remove ends the offer.
	// Neither waits for I/O in flight, which the session may be holding back. wait does.
	leave()
	remove() error
	wait()
}

// devices is the NBD frontend.
type devices struct {
	root string

	mu    sync.Mutex
	links map[string]bool // those that we have made
}

type exposedDevice struct {
	*device.Device
	owner *devices
	link  string
}

func (f *devices) expose(ctx context.Context, k *kept, d *disk, takeOver bool) (_ exposure, err error) {
	info := d.lun.Info()
	cfg := device.Config{
		Backend: k.record.backend(info), Export: d.export, Pool: k.pool, MaxTransfer: info.MaxTransfer,
		Patience: k.cfg.Service.Recovery.Limit, Log: k.log,
	}
	e := exposedDevice{owner: f}
	if takeOver {
		e.Device, err = device.TakeOver(cfg)
	} else {
		e.Device, err = device.Create(ctx, cfg)
	}
	if err != nil {
		return nil, err
	}
	if e.link, err = f.link(info.WWID, e.Path()); err != nil {
		k.log.Warn().Err(err).Str("device", e.Path()).Msg("the disk has no link")
	}
	return e, nil
}

var unsafeInName = regexp.MustCompile(`[^\w.:+=@-]`)

func (f *devices) link(wwid, path string) (string, error) {
	link := "/dev/disk/by-id/srp-" + unsafeInName.ReplaceAllString(wwid, "_")
	f.mu.Lock()
	defer f.mu.Unlock()
	if wwid == "" {
		return "", errors.New("it has no WWID")
	} else if f.links[link] {
		return "", fmt.Errorf("another session's device has %s", link)
	}
	file := filepath.Join(f.root, link)
	_ = os.Remove(file + ".new") // a predecessor may have left one
	if err := cmp.Or(os.MkdirAll(filepath.Dir(file), 0o755), os.Symlink("../../"+filepath.Base(path), file+".new"), os.Rename(file+".new", file)); err != nil {
		return "", err
	}
	f.links[link] = true
	return link, nil
}

func (e exposedDevice) describe(d *attach.Disk) {
	if e.Gone() { // its name may be another's by now
		d.Problem = "another program has disconnected its device"
	} else {
		d.Device, d.Link = e.Path(), e.link
	}
}

func (e exposedDevice) inUse() bool { return false }
func (e exposedDevice) leave()      { e.Leave() }
func (e exposedDevice) wait()       { e.Wait() }

// remove takes the link away first, as the device's name may be reused at once.
func (e exposedDevice) remove() (err error) {
	if e.link != "" {
		e.owner.mu.Lock()
		if delete(e.owner.links, e.link); sysfs.At(e.owner.root).Has(e.link) {
			err = os.Remove(filepath.Join(e.owner.root, e.link))
		}
		e.owner.mu.Unlock()
	}
	return errors.Join(err, e.Remove())
}
