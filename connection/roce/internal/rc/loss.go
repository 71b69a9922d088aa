package rc

// lossMeter estimates how many packets pass between two losses.
type lossMeter struct {
	usual int // or 0 before the first loss
	since int // the last loss
}

// farApart is where counting stops: such losses do not matter.
const farApart = 1 << 12

func (l *lossMeter) passed(packets int) { l.since = min(l.since+packets, farApart) }

func (l *lossMeter) lost() {
	if l.usual == 0 {
		l.usual = l.since
	}
	l.usual, l.since = max((7*l.usual+l.since+4)/8, 1), 0
}

func (l *lossMeter) distance() int {
	if l.usual == 0 {
		return farApart
	}
	return max(l.usual, l.since)
}

// losses tells a link that loses packets from one that is congested, for the bulk data in one direction.
// Our data cannot congest the opposite direction. If that loses about as much, a smaller window would not help.
type losses struct {
	data lossMeter
	// opposite counts only while that direction has no bulk data of its own.
	opposite lossMeter
}

// floor returns the bytes that a loss should leave of the window, or 0 if the cause may be congestion.
// Under go-back-N, a window near the distance between losses would mostly be sent in vain.
func (l *losses) floor(mtu int) int {
	const tolerance = 4 // our choice: the estimates are rough
	if opposite := l.opposite.distance(); opposite == farApart || opposite > tolerance*l.data.distance() {
		return 0
	}
	return min(l.data.distance()*mtu/2, smallWindow)
}
