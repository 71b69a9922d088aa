package udp

// TOS is IPv4's type of service or IPv6's traffic class: a DSCP, and then the two ECN bits.
type TOS uint8

const (
	ecnMask    TOS = 3
	ecnCapable TOS = 2 // ECT(0)
)

// WithECN returns t's DSCP with ECN bits that say whether a switch may mark the packet.
func (t TOS) WithECN(capable bool) TOS {
	if capable {
		return t&^ecnMask | ecnCapable
	}
	return t &^ ecnMask
}

// Congested reports whether a switch has marked the packet.
func (t TOS) Congested() bool { return t&ecnMask == ecnMask }
