// Package flowcontrol lets a transport tell the initiator how much data its path can take.
package flowcontrol

// Window is how much the peer should be asked to move at once. Asking for more only risks the loss of packets.
// A zero field means no limit.
type Window struct {
	// In is the bytes of all buffers that the peer is to write.
	In int
	// LargestIn and LargestOut are the bytes of one buffer that it is to write, or to read.
	LargestIn, LargestOut int
	// Recovering says that the peer's data waits for a lost packet to be sent again.
	Recovering bool
}
