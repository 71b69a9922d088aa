package disk_test

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/simnet"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	diskSize  = 1 << 20
	blockSize = 512
)

var (
	older = bytes.Repeat([]byte{7}, blockSize)
	newer = bytes.Repeat([]byte{9}, blockSize)
)

// setup says how a rig differs from the usual one, which has one disk behind two ports.
type setup struct {
	target   target.Config
	options  target.DiskOptions
	disk     disk.Config
	recovery nexus.Recovery
	channels int
	luns     int
	// onePort makes the two addresses one target port.
	onePort bool
	// secondPort, if set, returns the second port's disks.
	secondPort func(*testing.T, *rig) []*target.Disk
	// before, if set, runs before the disks are first checked.
	before func(*rig)
}

// command is one that has reached the target.
type command struct {
	srp.Cmd
	ch *target.Channel
	iu []byte
}

func (c *command) port() int { return int(c.ch.PortGroup()) - 1 }

func (c *command) respond(rsp srp.Rsp) bool {
	rsp.Tag, rsp.Credits = c.Tag, 1
	_ = c.ch.Send(rsp.Append(nil), nil) // it fails only once the channel has ended
	return true
}

func (c *command) fail(key scsi.SenseKey, code scsi.SenseCode) bool {
	return c.respond(srp.Rsp{Status: scsi.CheckCondition, Sense: (&scsi.Sense{Key: key, Code: code}).Append(nil)})
}

// fault sees each command, and reports whether it has dealt with it.
type fault func(*command) bool

// once applies f to the next command with that opcode.
func once(op scsi.Opcode, f fault) fault {
	done := false
	return func(c *command) bool {
		if done || c.CDB.Opcode() != op {
			return false
		}
		done = true
		return f(c)
	}
}

func swallow(*command) bool { return true }

type rig struct {
	*disk.Disk // the first
	t          *testing.T
	bed        *testbed.Bed
	ports      []*target.Target
	served     []*target.Disk
	stored     func() []byte // of the first
	nexuses    []*nexus.Nexus
	disks      []*disk.Disk

	mu       sync.Mutex
	fault    fault
	delay    time.Duration // of the next write
	commands []*command
}

func (r *rig) intercept(ch *target.Channel, iu []byte) bool {
	c := &command{ch: ch, iu: bytes.Clone(iu)}
	r.mu.Lock()
	defer r.mu.Unlock()
	if c.Parse(c.iu) != nil {
		return false
	}
	r.commands = append(r.commands, c)
	return r.fault != nil && r.fault(c)
}

func (r *rig) takeDelay(*srp.Cmd) (d time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	d, r.delay = r.delay, 0
	return d
}

func (r *rig) setFault(f fault) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.fault = f
}

// received returns the commands with that opcode since the last call.
func (r *rig) received(op scsi.Opcode) []*command {
	testbed.Settle()
	r.mu.Lock()
	defer r.mu.Unlock()
	commands := slices.DeleteFunc(r.commands, func(c *command) bool { return c.CDB.Opcode() != op })
	r.commands = nil
	return commands
}

// byPort counts what received returns.
func (r *rig) byPort(op scsi.Opcode) (counts [2]int) {
	for _, c := range r.received(op) {
		counts[c.port()]++
	}
	return counts
}

func run(t *testing.T, s setup, test func(*testing.T, *rig)) {
	t.Helper()
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		r := &rig{t: t, bed: b}
		r.serve(s)
		r.logIn(s)
		found, err := disk.Scan(t.Context(), r.nexuses[0], s.disk)
		check.NoError(t, err)
		for _, f := range found {
			check.NoError(t, f.Err)
			r.disks = append(r.disks, r.addPaths(disk.New(f.Info, s.disk)))
		}
		r.Disk = r.disks[0]
		if s.before != nil {
			s.before(r)
		}
		for _, d := range r.disks {
			check.NoError(t, d.Confirm(t.Context()))
		}
		r.received(0)
		test(t, r)
	})
}

func (r *rig) serve(s setup) {
	s.options.BlockSize = blockSize
	for i := range max(s.luns, 1) {
		d, stored := testbed.Disk(r.t, diskSize, s.options)
		r.served = append(r.served, d)
		if i == 0 {
			r.stored = stored
		}
	}
	s.target.Intercept, s.target.Delay = r.intercept, r.takeDelay
	r.ports = r.bed.ServePorts(s.target, 1, r.served...)
	second := r.bed.Endpoint(testbed.PortIP(1), roce.Config{})
	if s.onePort {
		r.ports[0].Listen(second)
		return
	}
	disks := r.served
	if s.secondPort != nil {
		disks = s.secondPort(r.t, r)
	}
	s.target.Controllers = testbed.PortGroup(2, disks...)
	r.ports = append(r.ports, target.Serve(second, s.target))
	r.t.Cleanup(func() { _ = r.ports[1].Close() })
}

// configs returns those of the two nexuses of a host.
func (r *rig) configs(s setup, host byte) (configs []nexus.Config) {
	from := r.bed.Endpoint(netip.AddrFrom4([4]byte{192, 0, 2, host}), roce.Config{PathTimeout: defaults.Silence})
	group := new(nexus.Group)
	for i := range 2 {
		dial := func(ctx context.Context, further bool) (*login.Conn, error) {
			return login.Dial(ctx, from.CM(), testbed.Identity, testbed.PortEntry(i), login.Config{Multichannel: further})
		}
		configs = append(configs, nexus.Config{Dial: dial, Group: group, Channels: s.channels, Recovery: &s.recovery})
	}
	return configs
}

func (r *rig) logIn(s setup) {
	for _, cfg := range r.configs(s, 100) {
		n, err := nexus.Open(r.t.Context(), cfg)
		if err != nil {
			n = nexus.Start(cfg, err)
		}
		r.t.Cleanup(func() { _ = n.Close() })
		r.nexuses = append(r.nexuses, n)
	}
}

func (r *rig) addPaths(d *disk.Disk) *disk.Disk {
	r.t.Cleanup(d.Close)
	for _, n := range r.nexuses {
		_, err := d.AddPath(n, d.Info().Number)
		check.NoError(r.t, err)
	}
	return d
}

// cut drops every datagram to or from some ports, and no other.
func (r *rig) cut(ports ...int) {
	r.bed.SetFault(func(from, to netip.Addr, _ []byte) []time.Duration {
		for _, port := range ports {
			if addr := testbed.PortIP(port); from == addr || to == addr {
				return nil
			}
		}
		return simnet.Pass
	})
}

func read(d *disk.Disk, lba int64) error {
	_, err := d.ReadAt(make([]byte, blockSize), lba*blockSize)
	return err
}

func write(d *disk.Disk, data []byte, lba int64) error {
	_, err := d.WriteAt(data, lba*blockSize)
	return err
}

// writeMany writes n blocks, one after the other.
func (r *rig) writeMany(d *disk.Disk, n int64) {
	r.t.Helper()
	for lba := range n {
		check.NoError(r.t, write(d, newer, lba))
	}
}

// timed is the result of a call, and how long it has taken.
type timed struct {
	err  error
	took time.Duration
}

func start(call func() error) <-chan timed {
	done, began := make(chan timed, 1), time.Now()
	go func() {
		err := call()
		done <- timed{err, time.Since(began)}
	}()
	return done
}

// holdWrite has the disk hold a write of older to block 0, and returns the port that it has come through.
func (r *rig) holdWrite(d time.Duration) (port int, done <-chan timed) {
	r.mu.Lock()
	r.delay = d
	r.mu.Unlock()
	done = start(func() error { return write(r.Disk, older, 0) })
	return r.received(scsi.OpWrite10)[0].port(), done
}

func (r *rig) reconnects() (n uint64) {
	for _, nexus := range r.nexuses {
		n += nexus.Stats().Reconnects
	}
	return n
}

var errTest = errors.New("for the test")
