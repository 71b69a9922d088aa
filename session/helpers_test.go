package session_test

import (
	"bytes"
	"context"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const diskSize = 2 << 20

// setup says how a rig differs from the usual one.
type setup struct {
	target       target.Config
	disk         target.DiskOptions
	session      session.Config
	profileDepth int
	// memory, if set, is the most bytes that the connection registers at once.
	memory int
	// recovers makes the session log in again when it has lost its channel.
	recovers bool
	// fault is in force from the start.
	fault fault
}

// fault sees each command, and reports whether it has dealt with it.
type fault func(c *command) bool

// command is one that has reached the target.
type command struct {
	srp.Cmd
	ch *target.Channel
	iu []byte
}

func (c *command) execute() { c.ch.Execute(c.iu) }

func (c *command) respond(rsp srp.Rsp) bool {
	rsp.Tag, rsp.Credits = c.Tag, 1
	_ = c.ch.Send(rsp.Append(nil), nil) // it fails only once the session has ended, which the test sees
	return true
}

func (c *command) fail(key scsi.SenseKey, code scsi.SenseCode) bool {
	return c.respond(srp.Rsp{Status: scsi.CheckCondition, Sense: (&scsi.Sense{Key: key, Code: code}).Append(nil)})
}

// rig is a session to one disk, with a view of what the target receives.
type rig struct {
	*session.Session
	bed    *testbed.Bed
	lun    *session.LUN
	stored func() []byte

	mu       sync.Mutex
	fault    fault
	channel  *target.Channel
	commands []*command
	others   [][]byte
}

func (r *rig) intercept(ch *target.Channel, iu []byte) bool {
	c := &command{ch: ch, iu: bytes.Clone(iu)}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.channel != ch { // tests read it without the lock, while probes arrive
		r.channel = ch
	}
	if err := c.Parse(iu); err != nil {
		r.others = append(r.others, c.iu)
		return false
	}
	r.commands = append(r.commands, c)
	return r.fault != nil && r.fault(c)
}

func (r *rig) setFault(f fault) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.fault = f
}

// received returns the commands since the last call, once all that can has arrived.
func (r *rig) received() []*command {
	testbed.Settle()
	r.mu.Lock()
	defer r.mu.Unlock()
	commands := r.commands
	r.commands = nil
	return commands
}

// send gives the initiator an IU.
func (r *rig) send(t *testing.T, iu []byte) {
	t.Helper()
	check.NoError(t, r.channel.Send(iu, nil))
}

func hold(*command) bool { return true }

// first applies f to the first n commands that read or write.
func first(n int, f fault) fault {
	return func(c *command) bool {
		if op := c.CDB.Opcode(); n == 0 || op != scsi.OpRead10 && op != scsi.OpWrite10 {
			return false
		}
		n--
		return f(c)
	}
}

func open(t *testing.T, b *testbed.Bed, s setup, disks ...*target.Disk) *rig {
	t.Helper()
	r := &rig{bed: b, fault: s.fault}
	s.target.Intercept = r.intercept
	b.Serve(s.target, disks...)
	entry := testbed.Entry
	entry.QueueDepth = s.profileDepth
	dial := func(ctx context.Context) (*login.Conn, error) {
		conn, err := login.Dial(ctx, b.Initiator.CM(), testbed.Identity, entry, login.Config{})
		if err == nil && s.memory > 0 {
			conn.Conn = limitMemory(conn.Conn, s.memory)
		}
		return conn, err
	}
	conn, err := dial(t.Context())
	check.NoError(t, err)
	if s.recovers {
		r.Session = session.NewRecovering(conn, s.session, session.Recovery{Redial: dial})
	} else {
		r.Session = session.New(conn, s.session)
	}
	t.Cleanup(func() { _ = r.Close() })
	return r
}

func run(t *testing.T, s setup, test func(*testing.T, *rig)) {
	t.Helper()
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		if s.disk.BlockSize == 0 {
			s.disk.BlockSize = 512
		}
		disk, stored := testbed.Disk(t, diskSize, s.disk)
		r := open(t, b, s, disk)
		luns, err := r.LUNs(t.Context())
		check.NoError(t, err)
		r.lun = luns[0]
		r.stored = stored
		r.received()
		test(t, r)
	})
}

func (r *rig) read(n int) error {
	_, err := r.lun.ReadAt(make([]byte, n), 0)
	return err
}

// openWindow reads and writes until the connection takes the largest transfer as one command.
func (r *rig) openWindow(t *testing.T) {
	t.Helper()
	data := make([]byte, diskSize)
	for range 3 {
		_, err := r.lun.ReadAt(data, 0)
		check.NoError(t, err)
		_, err = r.lun.WriteAt(data, 0)
		check.NoError(t, err)
	}
	check.NoError(t, r.lun.Sync())
	r.received()
}

func (r *rig) write(n int) error {
	_, err := r.lun.WriteAt(make([]byte, n), 0)
	return err
}

// startReads starts n reads, and returns where their results arrive.
func (r *rig) startReads(n int) <-chan error {
	errs := make(chan error, n)
	for range n {
		go func() { errs <- r.read(512) }()
	}
	return errs
}

func opcodes(commands []*command) (ops []scsi.Opcode) {
	for _, c := range commands {
		ops = append(ops, c.CDB.Opcode())
	}
	return ops
}
