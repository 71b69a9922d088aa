// Package ublk serves a disk to the kernel as /dev/ublkbN. The device outlives
// the process: its I/O waits, and a successor takes it over by its backend's name.
//
// An older kernel reads a new device's partition table in a thread of this process, under a lock that a takeover
// needs. If the process is killed meanwhile, it cannot exit, and the device stays, until the machine restarts.
package ublk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"sync"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/aio"
	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/support/bufpool"
)

// Disk is what a device serves. It must be safe for concurrent use.
type Disk interface {
	aio.Starter
	io.ReaderAt
	io.WriterAt
	WriteAtFUA(p []byte, offset int64) (int, error)
	Sync() error
	Discard(offset, length int64) error
	WriteZeroes(offset, length int64, unmap bool) error
	Limits() disk.Limits
}

// Config describes a device.
type Config struct {
	// Backend names it among all of the machine's.
	Backend string
	Disk    Disk
	// Size, BlockSize and MaxTransfer are in bytes. The last is the largest request that the kernel should make.
	Size                   int64
	BlockSize, MaxTransfer int
	// Depth is the most requests in flight on each of the disk's Channels. Zero channels are one.
	Depth, Channels   int
	ReadOnly, Discard bool
	Pool              *bufpool.Bounded
	Log               zerolog.Logger
}

// Device is a device that is being served.
type Device struct {
	id      devID
	backend string
	server  *server
	running sync.WaitGroup
}

// ErrGone says that a device is no longer there.
var ErrGone = errors.New("the device has been removed")

var errLeft = errors.New("the device is no longer served")

// Our choices.
const (
	recoveryPoll = 20 * time.Millisecond
	// releaseTime is the longest that a removal waits for the device's number to be free.
	releaseTime = time.Second
)

func newDevice(cfg Config, info devInfo) *Device {
	return &Device{id: info.dev, backend: cfg.Backend, server: newServer(cfg, info)}
}

// Create makes a device, and returns when the kernel has read from it. [Load] must have succeeded.
// After an error there may still be a device to [Device.Wait] for, as the disk can be holding that read back.
func Create(ctx context.Context, cfg Config) (*Device, error) { return Begin(ctx, cfg)() }

// Begin is [Create] in two steps. It returns once the device has its number, and goes on in the background. Most of
// that is waiting, so many devices can be made at once. finish must be called, and has the results of Create.
func Begin(ctx context.Context, cfg Config) (finish func() (*Device, error)) {
	d, err := add(cfg)
	var starting sync.WaitGroup
	if err == nil {
		starting.Go(func() { err = d.start(ctx, cfg) })
	}
	return func() (*Device, error) {
		starting.Wait()
		return d, err
	}
}

// add makes a device that has yet to start.
func add(cfg Config) (*Device, error) {
	p := cfg.params()
	var have features
	if err := exchange(cmdGetFeatures, anyDev, &have); err != nil {
		return nil, fmt.Errorf("ask the ublk driver for its features: %w", err)
	}
	queues, depth := cfg.queues(have, runtime.NumCPU())
	info := devInfo{
		queues: queues, depth: depth, maxIOBytes: p.maxSectors * sector, dev: anyDev,
		flags: needed | featureUpdateSize, serverFlags: mark(cfg.Backend),
	}
	if err := exchange(cmdAddDev, anyDev, &info); err != nil {
		return nil, fmt.Errorf("add a ublk device: %w", err)
	}
	return newDevice(cfg, info), nil
}

// start returns when the kernel has read from a new device. After a failure, it removes the device.
func (d *Device) start(ctx context.Context, cfg Config) error {
	p := cfg.params()
	disarm := context.AfterFunc(ctx, d.server.fail) // the only way to end that read while the disk is silent
	err := exchange(cmdSetParams, d.id, &p)
	if err == nil {
		err = d.serve(cmdStartDev)
	}
	if err == nil {
		d.awaitScan(ctx)
	}
	inTime := disarm()
	if !inTime {
		err = context.Cause(ctx)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("make a ublk device with blocks of %d bytes: %w", cfg.BlockSize, err), d.Remove())
	}
	return nil
}

// serve starts the queues, and then lets the kernel use them.
func (d *Device) serve(op uint32) error {
	if err := d.server.open(d.id); err != nil {
		return err
	}
	d.running.Go(func() { d.server.run(d.id.name()) })
	return control(d.server.serving, op, ctrlCmd{dev: d.id, data: uint64(os.Getpid())})
}

// TakeOver serves the device that a predecessor has left, as soon as the kernel has noticed that. It does not wait.
func TakeOver(cfg Config) (*Device, error) {
	info, err := devices.find(cfg.Backend)
	if err != nil {
		return nil, err
	}
	d := newDevice(cfg, info)
	if info.state == stateDead { // half made, or half removed
		return nil, errors.Join(ErrGone, d.Remove())
	}
	d.running.Go(func() {
		err := d.startRecovery()
		if err == nil {
			err = d.serve(cmdEndUserRecovery)
		}
		if err == nil {
			return
		}
		d.server.end(fmt.Errorf("take %s over: %w", d.Path(), err))
		if !errors.Is(d.Err(), errLeft) {
			cfg.Log.Error().Err(d.Err()).Msg("a device's I/O waits until the daemon is restarted")
		}
	})
	return d, nil
}

// startRecovery waits until the kernel has noticed that the predecessor has gone, and then begins the takeover.
func (d *Device) startRecovery() error {
	for {
		info, err := d.info()
		switch {
		case err != nil:
			return err
		case info.state == stateDead:
			return ErrGone
		case info.state == stateQuiesced:
			err := control(d.server.serving, cmdStartUserRecovery, ctrlCmd{dev: d.id})
			if errors.Is(err, unix.EINVAL) { // a predecessor has got this far
				return nil
			}
			if !errors.Is(err, unix.EBUSY) {
				return err
			}
		}
		select {
		case <-time.After(recoveryPoll):
		case <-d.server.serving.Done():
			return d.Err()
		}
	}
}

// info asks the kernel about the device. It returns ErrGone if the device's number is free, or another's.
func (d *Device) info() (devInfo, error) {
	info, err := d.id.info()
	if errors.Is(err, unix.ENODEV) || err == nil && info.serverFlags != mark(d.backend) {
		err = ErrGone
	}
	return info, err
}

// Path returns the device's node.
func (d *Device) Path() string { return d.id.path() }

// Err says why serving has ended, if it has.
func (d *Device) Err() error { return context.Cause(d.server.serving) }

// Stays reports whether the kernel may still have the device, with I/O that waits, even if serving has ended.
func (d *Device) Stays() bool {
	info, err := d.info()
	return !errors.Is(err, ErrGone) && (err != nil || info.state != stateDead)
}

// Leave stops answering at once, so that a successor gets what is in flight again.
func (d *Device) Leave() { d.server.end(errLeft) }

// Wait returns after Leave, once the disk has finished or failed all that is in flight.
func (d *Device) Wait() { d.running.Wait() }

// Remove deletes the device, and stops serving it. What is in flight fails.
//
// It lets go of the device first. The kernel's stop waits for the requests in flight, in a thread of this process.
// A newer kernel takes those back only once the device is closed, which a killed process with such a thread never does.
func (d *Device) Remove() error {
	defer d.Leave()
	_, err := d.info()
	if errors.Is(err, ErrGone) {
		return nil
	}
	if err != nil {
		return err
	}
	d.server.fail()
	d.Leave()
	d.server.awaitRelease()
	stopErr := control(context.Background(), cmdStopDev, ctrlCmd{dev: d.id})
	deleteErr := d.delete()
	if err := cmp.Or(stopErr, deleteErr); err != nil {
		return fmt.Errorf("remove %s: %w", d.Path(), err)
	}
	return nil
}

// delete deletes a device that has stopped. A driver that lacks the first command waits in the second until the
// device's number is free. That is in vain while the device is open, and a logout keeps it so.
func (d *Device) delete() error {
	cmd := ctrlCmd{dev: d.id}
	err := control(context.Background(), cmdDelDevAsync, cmd)
	if err == nil || errors.Is(err, unix.ENODEV) {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), releaseTime)
	defer cancel()
	err = control(ctx, cmdDelDev, cmd)
	if errors.Is(err, context.DeadlineExceeded) {
		return nil
	}
	return err
}
