package roce

import (
	"sync"
	"time"

	"github.com/srpinit/srpinit/connection/roce/internal/udp"
	"github.com/srpinit/srpinit/internal/aio"
)

// loanTime is our choice. A loan ends between one and two of these after its last renewal.
const loanTime = 100 * time.Millisecond

// lender lets a driver stand in for the endpoint's reader. It implements [aio.Port].
type lender struct {
	*reader
	socket udp.Shared
	lent   chan struct{} // for run; capacity 1

	mu       sync.Mutex
	borrower aio.Epoll // or nobody
	renewed  bool
}

const nobody aio.Epoll = -1

func newLender(r *reader, socket udp.Shared) *lender {
	return &lender{reader: r, socket: socket, lent: make(chan struct{}, 1), borrower: nobody}
}

func (l *lender) Borrow(set aio.Epoll) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.borrower == nobody && l.socket.Lend(set) == nil {
		l.borrower = set
		select {
		case l.lent <- struct{}{}:
		default:
		}
	}
	l.renewed = l.renewed || l.borrower == set
}

func (l *lender) Return(set aio.Epoll) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.borrower == set {
		l.takeBackLocked()
	}
}

func (l *lender) takeBackLocked() {
	l.socket.TakeBack(l.borrower)
	l.borrower, l.renewed = nobody, false
}

// expire ends a loan that has not been renewed since the last call, and reports whether there still is one.
func (l *lender) expire() (lent bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.borrower != nobody && !l.renewed {
		l.takeBackLocked()
	}
	l.renewed = false
	return l.borrower != nobody
}

// run ends loans that lapse, until done is closed. It has no timer while there is no loan.
func (l *lender) run(done <-chan struct{}) {
	timer := time.NewTimer(loanTime)
	defer timer.Stop()
	for {
		select {
		case <-done:
			return
		case <-l.lent:
			timer.Reset(loanTime)
		case <-timer.C:
			if l.expire() {
				timer.Reset(loanTime)
			} else {
				l.Flush()
			}
		}
	}
}
