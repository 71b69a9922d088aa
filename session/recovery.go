package session

import (
	"context"
	"math"
	"time"

	"github.com/srpinit/srpinit/internal/initiator/disk"
	"github.com/srpinit/srpinit/internal/initiator/nexus"
	"github.com/srpinit/srpinit/login"
)

// Recovery says how a session outlives its channels. A zero field takes its default.
//
// Before their blocks are used again, writes that were in flight are fenced: their keys are revoked; their channel is
// closed or else PacketLifetime passes; and a barrier completes. That is an ORDERED command where the
// target has one task set for all sessions, and a LOG SELECT on SCST. On any other target it is a LUN RESET
// if LUNReset allows one; otherwise the disk's writes fail with [ErrUnfenced]. Each disk's WWID
// and size are checked before any of its I/O. This assumes that all the target's ports share its task sets.
type Recovery struct {
	// Redial logs in with the same port IDs, and not as a further channel. It may try several
	// addresses, for as long as it likes or ctx allows. After an error it is called again.
	Redial func(ctx context.Context) (*login.Conn, error)
	// Limit is how long I/O waits for a channel. Zero is for ever.
	Limit time.Duration
	// Persist keeps the session Failing and redialling after Limit. Without it, the session ends.
	Persist bool
	// PacketLifetime is the longest that the network may hold a packet back (2 s).
	PacketLifetime time.Duration
	// Keepalive is the longest that the target may send nothing before a probe (1 s).
	// The transport's timeout then detects a dead peer.
	Keepalive time.Duration
	// AbortTimeout is the wait for each task management request (5 s).
	AbortTimeout time.Duration
	// LUNReset allows that step between ABORT TASK and a new channel, and for a write in doubt on a target
	// that has no other barrier. It aborts other hosts' commands too.
	LUNReset bool
	// Notify, if set, is told of each change between Running, Paused and Failing. It must not block.
	Notify func(State, error)
	// NotifyFence, if set, is told of a disk that cannot be fenced. It must not block.
	NotifyFence func(FenceEvent)
	// NotifyStall, if set, is told once of a command that has had no answer for 5 s, or for half of
	// [Config.CommandTimeout] if that is less. It must not block.
	NotifyStall func()
	// Clean is for [Resume]: the LUNs on which the predecessor has left no write in doubt. See [Session.HandOver].
	Clean []uint64
}

// ErrUnfenced says that a write was lost in flight, and that the target cannot show that it has ended. It could
// land after a newer write, so the disk's writes and discards fail. Reads and flushes go on. The fence is tried again
// after each reconnect, and by [LUN.Refresh]. A new session knows nothing of the write, and so can write.
var ErrUnfenced = disk.ErrUnfenced

// ErrStandby says that a target port does not serve a LUN now. It is why a recovering
// session leaves that port, and [Recovery.Redial] should then prefer another.
var ErrStandby = disk.ErrStandby

// FenceEvent reports a disk whose target has no barrier for old writes, or has one again.
//
// Its field LUN is the disk's number, and Err says why there is no barrier. Err wraps [ErrUnfenced] if the disk's
// writes now fail, and is nil when they work again. Otherwise no write is known to be in doubt, and it is a warning.
type FenceEvent = disk.FenceEvent

// NewRecovering is like [New], for a session that recovers.
func NewRecovering(conn *login.Conn, cfg Config, r Recovery) *Session {
	return newSession(nexus.New(conn, r.nexus(cfg)), r.disk(cfg))
}

func (r Recovery) nexus(cfg Config) nexus.Config {
	n := cfg.nexus()
	n.Dial = func(ctx context.Context, _ bool) (*login.Conn, error) { return r.Redial(ctx) }
	n.Recovery = &nexus.Recovery{
		Limit: r.Limit, Persist: r.Persist, PacketLifetime: r.PacketLifetime,
		Keepalive: r.Keepalive, BusyKeepalive: math.MaxInt64, // no other path waits for its reads
		AbortTimeout: r.AbortTimeout, LUNReset: r.LUNReset, Roams: true, NotifyStall: r.NotifyStall,
	}
	if r.Notify != nil {
		n.Recovery.Notify = func(state nexus.State, why error) { r.Notify(State(state), why) }
	}
	return n
}

func (r Recovery) disk(cfg Config) disk.Config {
	d := cfg.disk()
	d.NotifyFence = r.NotifyFence
	return d
}
