package nbd

import (
	"slices"
	"sync"
)

// connSet is the connections of one export's clients. Its zero value is empty.
type connSet struct {
	mu     sync.Mutex
	conns  map[stream]struct{}
	closed bool
}

// add adds conn, and reports false if the set has been closed.
func (s *connSet) add(conn stream) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return false
	}
	if s.conns == nil {
		s.conns = make(map[stream]struct{})
	}
	s.conns[conn] = struct{}{}
	return true
}

func (s *connSet) remove(conn stream) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.conns, conn)
}

func (s *connSet) empty() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.conns) == 0
}

// processes returns the IDs of the clients' processes, as far as the kernel tells them.
func (s *connSet) processes() (pids []int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for conn := range s.conns {
		if pid := conn.Process(); pid > 0 {
			pids = append(pids, pid)
		}
	}
	slices.Sort(pids)
	return slices.Compact(pids)
}

// close ends every connection, and refuses further ones.
func (s *connSet) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	for conn := range s.conns {
		conn.HangUp()
	}
}
