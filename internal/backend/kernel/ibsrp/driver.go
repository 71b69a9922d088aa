// Package ibsrp hands targets to Linux's SRP initiator, ib_srp, and manages its sessions through sysfs.
package ibsrp

import (
	"context"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/flock"
	"github.com/srpinit/srpinit/internal/linux/kmod"
	"github.com/srpinit/srpinit/internal/linux/ping"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
)

// Kernel is the operations that tests cannot fake with a tree of files.
type Kernel interface {
	// Load loads a module.
	Load(ctx context.Context, module string) error
	// Store writes to an attribute that does its work before the write returns.
	Store(ctx context.Context, path, value string) error
	// AddTarget has [Driver.FinishLogin] follow a write to add_target, even if this process dies. A failure of the
	// write is a bare [unix.Errno]. If ctx ends first, the write may go on, and the port stays locked until it ends.
	// Unless there is an error, the caller finishes the login and then calls done.
	AddTarget(ctx context.Context, w AddTarget, lock *os.File) (done func(), err error)
	// PrepareLogins does ahead of time what would delay the first AddTarget.
	PrepareLogins()
	// Flush is [blockdev.Flush].
	Flush(ctx context.Context, paths []string) []error
	// Log returns a function that reads the log's messages, from now on or from the oldest. It must be called.
	Log(oldest bool) (read func() []string)
	// Messages returns what the log has about SRP, failed I/O and ext file systems, from the oldest.
	Messages() []Message
	// Follow sends on logged, unless that is full, for each new message of ib_srp. It returns when ctx ends, or sooner.
	Follow(ctx context.Context, logged chan<- struct{})
	// Send returns one reply for each command. If ctx ends first, the commands may go on, and so does the lock.
	Send(ctx context.Context, b Batch, lock *os.File) ([]Reply, error)
	// Ping is [ping.Small].
	Ping(ctx context.Context, local, peer netip.Addr) error
	// Peers returns the destinations of ib_srp's RDMA-CM connections on a port.
	Peers(port Port) []netip.AddrPort
}

// Linux is the running kernel.
type Linux struct{}

// Load implements Kernel. Without root, the error is [fs.ErrPermission], which modprobe says only in words.
func (Linux) Load(ctx context.Context, module string) error {
	err := kmod.Load(ctx, module)
	if err != nil && os.Geteuid() != 0 {
		return fmt.Errorf("load the module %s: %w", module, fs.ErrPermission)
	}
	return err
}

// Flush implements Kernel.
func (Linux) Flush(ctx context.Context, paths []string) []error { return blockdev.Flush(ctx, paths) }

// Ping implements Kernel.
func (Linux) Ping(ctx context.Context, local, peer netip.Addr) error {
	return ping.Small(ctx, local, peer)
}

// Driver is ib_srp on the machine whose sys, dev and run are in Root.
type Driver struct {
	Root string
	Kernel
}

// Port is a local port.
type Port struct {
	Device string
	Number int
}

func (p Port) String() string { return fmt.Sprintf("%s:%d", p.Device, p.Number) }

func (d Driver) class(elements ...string) *sysfs.Dir {
	return sysfs.At(d.Root, "sys/class", filepath.Join(elements...))
}

// need loads a module, unless the directory that it provides is there.
func (d Driver) need(ctx context.Context, module, provides string) error {
	if sysfs.At(d.Root).Has(provides) {
		return nil
	}
	return d.Load(ctx, module)
}

// MaxImmediateData returns how much data ib_srp would put in a command. It is zero if the module is not loaded.
func (d Driver) MaxImmediateData() int {
	parameters := sysfs.At(d.Root, "sys/module/ib_srp/parameters")
	if parameters.Text("use_imm_data") != "Y" {
		return 0
	}
	return int(parameters.Number("max_imm_data"))
}

// lock excludes all other holders of a name, in any process. A port's name guards its logins.
func (d Driver) lock(ctx context.Context, name string) (*os.File, error) {
	f, err := flock.Open(ctx, filepath.Join(d.runDir(), name+".lock"), flock.Exclusive)
	if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("wait for an earlier login or logout on %s: %w", name, err)
	}
	return f, err
}

// poll waits for a condition that sysfs does not signal.
func poll(ctx context.Context, what string, done func() (bool, error)) error {
	for {
		began := time.Now()
		if ok, err := done(); ok || err != nil {
			return err
		}
		// A slow check gets a longer pause, which leaves the processor to what is awaited.
		pause := min(10*time.Millisecond+4*time.Since(began), 200*time.Millisecond)
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return fmt.Errorf("wait for %s: %w", what, context.Cause(ctx))
		}
	}
}
