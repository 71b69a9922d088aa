package rc

func newReadWindow(buffer int) congestionWindow {
	const page = 4 << 10
	return congestionWindow{size: smallWindow, step: page, limit: max(buffer, smallWindow), gain: 10}
}

// ReadWindow returns how many bytes the peer should be asked to WRITE at once.
// A requester need not slow down after a loss, and soft RoCE does not. So only asking for less is sure to help.
func (m *Machine) ReadWindow() int { return m.inbound.size }

// AwaitsWrites reports whether the peer has been asked for data.
func (m *Machine) AwaitsWrites() bool { return m.err == nil && m.Memory.writable > 0 }

// AwaitsRetransmission reports whether a gap in the peer's packets holds all its data up.
func (m *Machine) AwaitsRetransmission() bool { return m.responder.silent }

// readWindowMatters reports whether a smaller read window could help against congestion.
// It cannot without reads, nor while the last decrease has yet to take effect.
func (m *Machine) readWindowMatters() bool {
	size, asked := m.inbound.size, m.Memory.writable
	return asked > 0 && (size > smallWindow || asked <= 2*size)
}

// requestArrived accounts for a request packet that has come in sequence.
func (m *Machine) requestArrived() {
	m.inboundLosses.data.passed(1)
	if m.Memory.writable == 0 {
		m.pacer.losses.opposite.passed(1)
	}
}

// requestMissed accounts for a gap in the peer's requests.
func (m *Machine) requestMissed() {
	m.inboundLosses.data.lost()
	if m.Memory.writable == 0 {
		m.pacer.losses.opposite.lost()
	}
	if m.readWindowMatters() {
		m.inbound.shrink(m.inboundLosses.floor(m.cfg.MTU))
	}
}
