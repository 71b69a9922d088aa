package ibsrp

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Command is a SCSI command that receives up to Len bytes, or with Out sends that many: Data, and then zeros.
type Command struct {
	CDB  scsi.CDB
	Len  int
	Out  bool
	Data []byte `json:",omitempty"`
}

// Batch is commands for one block device. Timeout is when the kernel starts its error handling for one of them.
type Batch struct {
	Device   string
	Timeout  time.Duration
	Commands []Command
}

// Reply is the target's answer to a [Command].
type Reply struct {
	Status scsi.Status
	Sense  scsi.Sense
	Data   []byte
}

// batchOutcome is what the helper says of a [Batch].
type batchOutcome struct {
	Replies []Reply
	Failure string
}

// Send implements Kernel, through [Helper]: a process cannot exit while it waits for a command.
func (Linux) Send(ctx context.Context, b Batch, lock *os.File) ([]Reply, error) {
	conn, theirs, err := socketPair(unix.SOCK_STREAM)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	err = helper.send(job{Batch: &b}, lock, theirs)
	_ = theirs.Close() // the helper has its own copy
	if err != nil {
		return nil, fmt.Errorf("start the process that sends commands: %w", err)
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.SetReadDeadline(time.Now()) })
	defer stop()
	var result batchOutcome
	err = json.NewDecoder(conn).Decode(&result)
	switch {
	case err != nil && ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case err != nil:
		return nil, fmt.Errorf("read the answers of %s: %w", b.Device, err)
	case len(result.Replies) != len(b.Commands):
		return nil, fmt.Errorf("ask %s: %s", b.Device, result.Failure)
	}
	return result.Replies, nil
}

// serve sends the commands. The lock lasts until the last one has ended, whatever becomes of the parent.
func (b Batch) serve(lock, parent *os.File) {
	defer parent.Close()
	replies, err := b.run()
	_ = lock.Close() // nothing was written
	result := batchOutcome{Replies: replies}
	if err != nil {
		result.Failure = err.Error()
	}
	_ = json.NewEncoder(parent).Encode(result) // it may be gone
}

// maxAttentions is our choice: how many unit attentions may be queued in front of one command.
const maxAttentions = 8

// run stops at the first command that gets no answer. It repeats one that meets a unit attention. The kernel has
// seen that by then, as it passes all sense data to udev and to the device handler, whoever sent the command.
func (b Batch) run() (replies []Reply, err error) {
	fd, err := unix.Open(b.Device, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("open", err)
	}
	defer unix.Close(fd)
	for _, c := range b.Commands {
		var reply Reply
		for range maxAttentions {
			reply, err = c.execute(fd, b.Timeout)
			if err != nil {
				return nil, fmt.Errorf("%v: %w", c.CDB.Opcode(), err)
			}
			if reply.Sense.Key != scsi.UnitAttention {
				break
			}
		}
		replies = append(replies, reply)
	}
	return replies, nil
}

// sgHeader is Linux's struct sg_io_hdr.
type sgHeader struct {
	interfaceID, direction int32
	cdbLen, senseLen       uint8
	_                      uint16
	dataLen                uint32
	data, cdb, sense       *byte
	milliseconds           uint32
	_                      [2]uint32
	_                      uintptr
	status                 scsi.Status
	_                      [2]uint8
	senseWritten           uint8
	hostStatus             uint16
	_                      uint16
	residue                int32
	_                      [2]uint32
}

// From Linux's scsi/sg.h.
const (
	sgIO         = 0x2285
	sgToDevice   = -2
	sgFromDevice = -3
)

func (c Command) execute(fd int, timeout time.Duration) (Reply, error) {
	lengthOfGroup := [8]uint8{6, 10, 10, 16, 16, 12, 16, 16}
	data, sense := make([]byte, c.Len), make([]byte, 96)
	header := &sgHeader{
		interfaceID: 'S', direction: sgFromDevice, milliseconds: uint32(timeout.Milliseconds()),
		cdb: &c.CDB[0], cdbLen: lengthOfGroup[c.CDB[0]>>5],
		data: unsafe.SliceData(data), dataLen: uint32(len(data)),
		sense: &sense[0], senseLen: uint8(len(sense)),
	}
	if c.Out {
		header.direction = sgToDevice
		copy(data, c.Data)
	}
	var pinner runtime.Pinner
	defer pinner.Unpin()
	for _, buffer := range []*byte{header.cdb, header.data, header.sense} {
		pinner.Pin(buffer)
	}
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), sgIO, uintptr(unsafe.Pointer(header)))
	reply := Reply{Status: header.status}
	switch {
	case errno != 0:
		return reply, errno
	case reply.Status == scsi.CheckCondition:
		_ = reply.Sense.Parse(sense[:min(int(header.senseWritten), len(sense))]) // without it, the command has just failed
	case reply.Status != scsi.Good:
	case header.hostStatus != 0:
		return reply, fmt.Errorf("the path has failed the command, with host status %d", header.hostStatus)
	default:
		reply.Data = data[:len(data)-min(max(int(header.residue), 0), len(data))]
	}
	return reply, nil
}
