// Package defaults holds the default of each tunable, for the library and for config alike.
package defaults

import "time"

// The nth wait for a MAD is MADTimeout × n², up to MADMaxTimeout: 5.4 s in all.
const (
	MADTimeout    = 100 * time.Millisecond
	MADMaxTimeout = time.Second
	MADAttempts   = 7
)

const (
	// RMPPTimeout is Linux's limit on receiving one message.
	RMPPTimeout = 40 * time.Second
	// RMPPMaxMessage holds the NodeRecords of a subnet that uses every LID.
	RMPPMaxMessage = 8 << 20
)

const (
	// SAOutstanding hides the round trip, and is a small share of an SM's queue.
	SAOutstanding = 16
	// SATimeout is short, because a port stays active when its SM has died.
	SATimeout = 10 * time.Second
	// Rescan is what srp_daemon's packaged service uses.
	Rescan = time.Minute
)

// A handshake recovers from a loss quickly, and gives up after 4 s. 16 is the most a REQ can state.
const (
	CMTimeout  = 250 * time.Millisecond
	CMAttempts = 16
)

const (
	// ACKTimeout is the target's retransmission timer, which every lost READ response may cost.
	// Hardware gives up after eight, so a much shorter one turns a scheduling pause into a failure.
	ACKTimeout = 125 * time.Millisecond
	// RetryCount is the most that a REQ can allow, for timeouts and for RNR NAKs.
	RetryCount = 7
	// PathTimeout is how long we retransmit to a silent peer.
	PathTimeout = 30 * time.Second
)

// VerbsMemory is the data buffers of one connection on an adapter. It is as much as the daemon lets a session use.
const VerbsMemory = 16 << 20

// The pause after a failed login starts at LoginBackoff and doubles.
const (
	LoginAttempts = 3
	LoginBackoff  = 250 * time.Millisecond
)

const (
	// QueueDepth is what Linux's target grants.
	QueueDepth = 128
	// MaxTransfer is the largest READ or WRITE.
	MaxTransfer = 1 << 20
	// MaxIULen fits 8 KiB of immediate data, like the request of Linux's initiator.
	MaxIULen = 8260
	// CommandTimeout exceeds PathTimeout, so that a dead path is reported as such.
	CommandTimeout = 60 * time.Second
)

const (
	// RecoveryLimit is the longest that Linux's initiator can wait, too.
	RecoveryLimit = 10 * time.Minute
	// PacketLifetime is far above the queues of any switch, and above the wait for a neighbour's address.
	PacketLifetime = 2 * time.Second
	// Keepalive and then Silence find a dead channel. A fault must last a second before
	// a target drops a channel, so I/O resumes within 2 s of its end.
	Keepalive = time.Second
	// BusyKeepalive and then Silence find one that has commands outstanding within 2 s.
	BusyKeepalive = 250 * time.Millisecond
	// Silence can be short, because a needless reconnect is harmless.
	Silence = 1500 * time.Millisecond
	// AbortTimeout is Linux's.
	AbortTimeout = 5 * time.Second
)

// SmallerIULens are tried in turn on a target that refuses our size without naming its own:
// 4 KiB of immediate data, COMSTAR's limit, and Linux's request without immediate data.
func SmallerIULens() []int { return []int{4164, 996, 260} }
