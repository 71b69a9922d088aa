package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// maxBlockSize is our choice, and the most that Linux's block layer takes.
const maxBlockSize = 64 << 10

func supportedBlockSize(size int64) bool {
	return size >= 512 && size <= maxBlockSize && size&(size-1) == 0
}

// unit asks a logical unit about itself.
type unit struct {
	s    *Session
	addr scsi.LUN
	// noWait is [request.noWait] for each command.
	noWait bool
}

// unitState is what all LUN values of one unit share.
type unitState struct {
	// rmwLock is held exclusively while a block is read, changed in part and written back.
	rmwLock rwLock
	// attentions counts the events after which the unit may be another disk:
	// unit attentions, asynchronous events, being reported missing, and lost commands or channels.
	attentions    atomic.Uint64
	inDoubtWrites inDoubtWrites
	// fencing is held during a fence. unfenced is set, before the disk counts as confirmed, if that found no barrier.
	fencing  rwLock
	unfenced atomic.Pointer[error]
	// postponed is the reservation conflict that stopped the last fence. While it is set, each write retries the fence.
	postponed atomic.Pointer[error]
	// caches has an entry for each WWID that the unit has had. The session's lock guards the map.
	caches map[string]*cacheState
	// missing says that the target last had no such unit.
	missing atomic.Bool
}

func (u unit) state() *unitState {
	u.s.mu.Lock()
	defer u.s.mu.Unlock()
	if u.s.units[u.addr] == nil {
		u.s.units[u.addr] = &unitState{rmwLock: newRWLock(), fencing: newRWLock(), caches: make(map[string]*cacheState)}
		if u.s.recovery != nil { // an earlier session may have been cut off
			u.s.units[u.addr].inDoubtWrites.addPrecaution()
		}
	}
	return u.s.units[u.addr]
}

var errNotADisk = errors.New("not a disk")

// report runs a command that returns data, and hands parse only what the target really sent.
func (u unit) report(ctx context.Context, cdb scsi.CDB, parse func([]byte) error) error {
	r := request{lun: u.addr, cdb: cdb, data: make([]byte, cdb.AllocationLen()), noWait: u.noWait}
	o, err := u.s.execute(ctx, &r)
	if err != nil {
		return err
	}
	return parse(r.data[:o.moved])
}

// vpd returns the body of a page, asking at first for no more than old disks can be asked.
func (u unit) vpd(ctx context.Context, page scsi.Page) ([]byte, error) {
	var data []byte
	keep := func(b []byte) error { data = b; return nil }
	err := u.report(ctx, scsi.InquiryVPD(page, math.MaxUint8), keep)
	if n := scsi.VPDLen(data); err == nil && n > len(data) {
		err = u.report(ctx, scsi.InquiryVPD(page, uint16(min(n, math.MaxUint16))), keep)
	}
	var v scsi.VPD
	if err == nil {
		err = v.Parse(data)
	}
	if err == nil && v.Page != page {
		err = fmt.Errorf("asked for VPD page 0x%02x and got 0x%02x", uint8(page), uint8(v.Page))
	}
	return v.Body, err
}

// identity is what must stay the same for a LUN to be the same disk.
type identity struct {
	wwid     string
	capacity scsi.Capacity
}

func (u unit) identify(ctx context.Context) (id identity, err error) {
	page, err := u.vpd(ctx, scsi.PageIdentification)
	if err == nil {
		id.wwid, err = scsi.ParseWWID(page)
	}
	if err != nil && !unsupported(err) {
		return id, err
	}
	c := &id.capacity
	err = u.report(ctx, scsi.ReadCapacity16(), c.Parse)
	if unsupported(err) {
		if err = u.report(ctx, scsi.ReadCapacity10(), (*scsi.Capacity10)(c).Parse); c.LastLBA == math.MaxUint32 {
			err = errors.New("the disk is too large for the only READ CAPACITY that it knows")
		}
	}
	switch size := c.BlockSize; {
	case err != nil:
	case !supportedBlockSize(int64(size)):
		err = fmt.Errorf("blocks of %d bytes are not supported, only powers of two from 512 to %d", size, maxBlockSize)
	case c.LastLBA >= math.MaxInt64/scsi.LBA(size):
		err = fmt.Errorf("the last block, %d, is beyond 8 EiB", c.LastLBA)
	}
	return id, err
}

// description is all that is known of a disk. It is replaced, never changed.
type description struct {
	info     Info
	id       identity
	mode     scsi.Mode
	maxUnmap uint32
	// modeReserved says that a reservation hid the mode data.
	modeReserved bool
	// partial says that it comes from another process, and has only info and id.
	partial bool
}

func (u unit) newLUN() *LUN { return &LUN{unit: u, unitState: u.state(), checking: newRWLock()} }

func (u unit) open(ctx context.Context) (*LUN, error) {
	l := u.newLUN()
	l.checked.Store(l.attentions.Load())
	d, err := u.describe(ctx)
	if err == nil {
		err = l.fence(ctx, d.info.Vendor)
	}
	if err != nil {
		return nil, err
	}
	if l.postponed.Load() != nil {
		l.attentions.Add(1) // so that the first I/O tries the fence again
	}
	l.bindCache(d.id.wwid)
	l.known.Store(d)
	l.noWait = false // I/O waits for the unit
	u.s.hasDisk.Store(true)
	return l, nil
}

func (u unit) describe(ctx context.Context) (*description, error) {
	var inquiry scsi.InquiryData
	err := u.report(ctx, scsi.Inquiry(scsi.InquiryLen), inquiry.Parse)
	if err != nil {
		return nil, err
	}
	if inquiry.Peripheral != scsi.PeripheralDisk {
		return nil, errNotADisk
	}
	u.state().missing.Store(false)
	d := new(description)
	if d.id, err = u.identify(ctx); err != nil {
		return nil, err
	}
	// Without mode data we assume the safe case: a write cache, and no FUA.
	err = u.report(ctx, scsi.ModeSenseCaching(192), d.mode.Parse)
	d.modeReserved = reserved(err)
	if err != nil && !unsupported(err) && !d.modeReserved {
		return nil, err
	}
	limits, err := u.limits(ctx, d.id.capacity.Thin)
	if err != nil {
		return nil, err
	}
	blockSize := int(d.id.capacity.BlockSize)
	blocks := max(u.s.cfg.MaxTransfer/blockSize, 1)
	d.maxUnmap = limits.MaxUnmap
	d.info = Info{
		Number: u.addr.Number(), WWID: d.id.wwid, Vendor: inquiry.Vendor, Product: inquiry.Product,
		Size: int64(d.id.capacity.LastLBA+1) * int64(blockSize), BlockSize: blockSize,
		MaxTransfer: int(min(int64(blocks), int64(cmp.Or(limits.MaxTransfer, math.MaxUint32)))) * blockSize,
		ReadOnly:    d.mode.WriteProtected, Discard: d.maxUnmap > 0,
	}
	return d, nil
}

// limits returns the block limits, with MaxUnmap zero unless UNMAP works.
func (u unit) limits(ctx context.Context, thin bool) (limits scsi.BlockLimits, err error) {
	pages, err := u.vpd(ctx, scsi.PageSupported)
	if unsupported(err) {
		return limits, nil
	}
	read := func(page scsi.Page, parse func([]byte) error) {
		if err == nil && slices.Contains(pages, byte(page)) {
			var body []byte
			if body, err = u.vpd(ctx, page); err == nil {
				err = parse(body)
			}
		}
	}
	provisioning := scsi.Provisioning{Unmap: thin} // the page is newer than UNMAP
	read(scsi.PageBlockLimits, limits.Parse)
	read(scsi.PageProvisioning, provisioning.Parse)
	if !thin || !provisioning.Unmap || limits.MaxUnmapExtents == 0 {
		limits.MaxUnmap = 0
	}
	return limits, err
}
