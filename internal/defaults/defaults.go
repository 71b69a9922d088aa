// Package defaults holds the default of each tunable, for the library and for config alike.
package defaults

import "time"

// The nth wait for a MAD is MADTimeout × n², up to MADMaxTimeout: 5.4 s in all.
const (
	MADTimeout    = 100 * time.Millisecond
	MADMaxTimeout = time.Second
	MADAttempts   = 7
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
