// Package crc computes the IEEE CRC-32 in whichever way is fastest on this processor.
//
// The standard library uses special instructions where it finds them, but not the widest that many processors have.
// An emulator runs them one bit at a time, and some processors have none. Shifts of whole words are faster there.
package crc

import (
	"encoding/binary"
	"hash/crc32"
	"math"
	"sync"
	"time"
)

// Update returns the CRC of a message that has the CRC sum so far, and goes on with p. An empty message has the CRC 0.
// The first call times each way, which takes some microseconds.
func Update(sum uint32, p []byte) uint32 {
	choice.Do(choose)
	return fastest(sum, p, nil)
}

// Copy is like Update, and also copies p to the start of to, which must be long enough.
func Copy(sum uint32, to, p []byte) uint32 {
	choice.Do(choose)
	return fastest(sum, p, to[:len(p)])
}

// way is Copy, or Update if to is nil.
type way func(sum uint32, p, to []byte) uint32

// thenCopy makes a way of a function that only sums. The copy finds p in the cache.
func thenCopy(update func(uint32, []byte) uint32) way {
	return func(sum uint32, p, to []byte) uint32 {
		sum = update(sum, p)
		copy(to, p)
		return sum
	}
}

var (
	choice  sync.Once
	fastest way
)

func choose() {
	least := time.Duration(math.MaxInt64)
	for _, f := range ways() {
		if took := cost(f); took < least {
			fastest, least = f, took
		}
	}
}

// ways returns those that this processor can run.
func ways() []way { return append([]way{thenCopy(byLibrary), thenCopy(byShifts)}, vectorWays()...) }

// cost returns the least time that f takes for a packet. The least ignores cold caches and interruptions.
func cost(f way) time.Duration {
	const trials, packet = 5, 4096
	p := make([]byte, packet)
	least := time.Duration(math.MaxInt64)
	for range trials {
		began := time.Now()
		f(1, p, nil)
		least = min(least, time.Since(began))
	}
	return least
}

func byLibrary(sum uint32, p []byte) uint32 { return crc32.Update(sum, crc32.IEEETable, p) }

// byShifts shortens the message without changing its CRC, and uses a table only for the rest.
//
// The CRC's polynomial divides x³⁰⁰ + x¹⁵⁵ + x¹¹⁷ + x⁸⁹ + 1. So a bit may be dropped if it is added to the bits that
// come 145, 183, 211 and 300 places later. Those of one word lie in the second to fifth word after it.
func byShifts(sum uint32, p []byte) uint32 {
	const word, reach = 8, 5
	if len(p) < reach*word {
		return ^byTable(^sum, p)
	}
	// What is still to be added to each of the next five words.
	a, b, c, d, e := uint64(^sum), uint64(0), uint64(0), uint64(0), uint64(0)
	for len(p) >= (reach+4)*word { // four words a turn, because an emulator pays for each branch
		a, b, c, d, e = drop(binary.LittleEndian.Uint64(p)^a, b, c, d, e)
		a, b, c, d, e = drop(binary.LittleEndian.Uint64(p[word:])^a, b, c, d, e)
		a, b, c, d, e = drop(binary.LittleEndian.Uint64(p[2*word:])^a, b, c, d, e)
		a, b, c, d, e = drop(binary.LittleEndian.Uint64(p[3*word:])^a, b, c, d, e)
		p = p[4*word:]
	}
	var rest [(reach + 4) * word]byte
	for i, added := range [reach]uint64{a, b, c, d, e} {
		binary.LittleEndian.PutUint64(rest[i*word:], binary.LittleEndian.Uint64(p[i*word:])^added)
	}
	return ^byTable(byTable(0, rest[:reach*word]), p[reach*word:])
}

// drop adds the word w to the five after it. b to e are what the first four of those have had so far.
func drop(w, b, c, d, e uint64) (_, _, _, _, _ uint64) {
	return b, c ^ w<<17 ^ w<<55, d ^ w>>47 ^ w>>9 ^ w<<19, e ^ w>>45 ^ w<<44, w >> 20
}

func byTable(register uint32, p []byte) uint32 {
	table := crc32.IEEETable
	for _, b := range p {
		register = table[byte(register)^b] ^ register>>8
	}
	return register
}
