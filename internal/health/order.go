package health

import (
	"cmp"
	"net/netip"
	"strings"

	"github.com/srpinit/srpinit/internal/support/hexid"
)

// compareNames orders text as people do, with host9 before host10.
func compareNames(a, b string) int {
	restA, restB := a, b
	for restA != "" && restB != "" {
		wordA, wordB := firstWord(restA), firstWord(restB)
		restA, restB = restA[len(wordA):], restB[len(wordB):]
		order := strings.Compare(wordA, wordB)
		if isDigit(rune(wordA[0])) && isDigit(rune(wordB[0])) {
			wordA, wordB = strings.TrimLeft(wordA, "0"), strings.TrimLeft(wordB, "0")
			order = cmp.Or(len(wordA)-len(wordB), strings.Compare(wordA, wordB))
		}
		if order != 0 {
			return order
		}
	}
	return cmp.Or(len(restA)-len(restB), strings.Compare(a, b))
}

// firstWord returns the run of digits, or of anything else, with which s starts.
func firstWord(s string) string {
	end := strings.IndexFunc(s, func(r rune) bool { return isDigit(r) != isDigit(rune(s[0])) })
	if end < 0 {
		return s
	}
	return s[:end]
}

func isDigit(r rune) bool { return '0' <= r && r <= '9' }

// comparePorts orders addresses and GIDs by their values, and puts other names first.
func comparePorts(a, b string) int {
	return cmp.Or(addressOf(a).Compare(addressOf(b)), compareNames(a, b))
}

// addressOf returns the address or the GID in a port's name. It is zero if there is none.
func addressOf(port string) netip.Addr {
	withPort, err := netip.ParseAddrPort(port)
	if err == nil {
		return withPort.Addr()
	}
	gid, err := hexid.GID(port)
	if err != nil {
		return netip.Addr{}
	}
	return netip.AddrFrom16(gid).Unmap()
}

// comparePaths goes by the ports, so that a path keeps its place when it gets a new session.
func comparePaths(a, b Path) int {
	return cmp.Or(comparePorts(a.LocalPort, b.LocalPort), comparePorts(a.TargetPort, b.TargetPort),
		strings.Compare(a.id.key, b.id.key), compareNames(a.Session, b.Session))
}
