// Package lunstat defines what package session tells the daemon about its LUNs. It is no part of the library.
package lunstat

import (
	"cmp"
	"errors"
	"time"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// ErrShrunk is in the error of a disk that has kept its name and its block size, but not all its blocks.
var ErrShrunk = errors.New("it has shrunk")

// IO counts a disk's requests. One that needs several commands counts once for each.
type IO struct {
	Reads, Writes         uint64
	ReadBytes, WriteBytes uint64
	// ReadTime and WriteTime are the sums of the latencies, which include retries and waits for a path.
	ReadTime, WriteTime time.Duration
	// Errors counts the requests that have failed, and the commands that have got no response.
	Errors uint64
}

// Note counts a READ or WRITE that has succeeded.
func (c *IO) Note(write bool, bytes int, latency time.Duration) {
	if write {
		c.Writes++
		c.WriteBytes += uint64(bytes)
		c.WriteTime += latency
	} else {
		c.Reads++
		c.ReadBytes += uint64(bytes)
		c.ReadTime += latency
	}
}

// Add adds other to c.
func (c *IO) Add(other IO) {
	c.Reads += other.Reads
	c.Writes += other.Writes
	c.ReadBytes += other.ReadBytes
	c.WriteBytes += other.WriteBytes
	c.ReadTime += other.ReadTime
	c.WriteTime += other.WriteTime
	c.Errors += other.Errors
}

// Findings is the result of one look at a session's LUNs.
type Findings struct {
	// Listed is the numbers of all the target's logical units.
	Listed []uint64
	// Disks has an entry for each disk that was asked about.
	Disks []Condition
}

// Condition is what the target says about one disk.
type Condition struct {
	// Gone says that the target has no disk at the LUN.
	Gone bool
	// Access is the ALUA state on the port in use. It is nil if that is not known.
	Access *scsi.AccessState
	// Refusal is the failure of a command that every working disk serves, or nil.
	Refusal error
	// WriteLost is why every flush fails, or nil.
	WriteLost error
	// Described says that the target has answered the questions behind the fields below.
	Described bool
	// Outdated says that the disk has grown, or that its write protection has changed.
	Outdated bool
	// Barred is what another host's reservation forbids.
	Barred Barred
}

// After returns c as the successor of an older condition. Where the target has not answered, that stays.
func (c Condition) After(older Condition) Condition {
	c.WriteLost = cmp.Or(c.WriteLost, older.WriteLost)
	if !c.Described && !c.Gone {
		c.Barred = older.Barred
		if c.Refusal == nil && c.Access == nil {
			c.Refusal = older.Refusal
		}
	}
	return c
}

// Barred is what a reservation keeps a session from.
type Barred uint8

// The degrees.
const (
	BarredNothing Barred = iota
	BarredWrites
	BarredAll
)
