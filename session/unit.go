package session

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"

	"github.com/srpinit/srpinit/internal/wire"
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

// state returns the unit's shared state, and creates it on first use.
func (u unit) state() *unitState {
	u.s.mu.Lock()
	defer u.s.mu.Unlock()
	if state := u.s.units[u.addr]; state != nil {
		return state
	}
	state := &unitState{rmwLock: newRWLock(), fencing: newRWLock(), caches: make(map[string]*cacheState)}
	if u.s.recovery != nil { // an earlier session may have left writes in flight
		state.inDoubtWrites.addPrecaution()
	}
	u.s.units[u.addr] = state
	return state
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

// reportWhole is report for an answer of any length.
// It offers size bytes, and then more for as long as parse finds the answer cut short.
func (u unit) reportWhole(
	ctx context.Context, ask func(size uint32) scsi.CDB, size uint32, parse func([]byte) error,
) error {
	const growth = 8
	for {
		err := u.report(ctx, ask(size), parse)
		if !errors.Is(err, wire.ErrTruncated) || size*growth > math.MaxUint16 {
			return err
		}
		size *= growth
	}
}

// vpd returns the body of a page. It asks for 255 bytes first, which is the most that old disks accept.
func (u unit) vpd(ctx context.Context, page scsi.Page) ([]byte, error) {
	var data []byte
	keep := func(b []byte) error {
		data = b
		return nil
	}
	if err := u.report(ctx, scsi.InquiryVPD(page, math.MaxUint8), keep); err != nil {
		return nil, err
	}
	if n := scsi.VPDLen(data); n > len(data) {
		if err := u.report(ctx, scsi.InquiryVPD(page, uint16(min(n, math.MaxUint16))), keep); err != nil {
			return nil, err
		}
	}
	var v scsi.VPD
	if err := v.Parse(data); err != nil {
		return nil, err
	}
	if v.Page != page {
		return nil, fmt.Errorf("asked for VPD page 0x%02x and got 0x%02x", uint8(page), uint8(v.Page))
	}
	return v.Body, nil
}

// identity is what must stay the same for a LUN to be the same disk.
type identity struct {
	wwid     string
	capacity scsi.Capacity
}

// identify reads the unit's WWID and capacity, and fails if srpinit cannot use a disk of that shape.
func (u unit) identify(ctx context.Context) (identity, error) {
	wwid, err := u.wwid(ctx)
	if err != nil {
		return identity{}, err
	}
	capacity, err := u.capacity(ctx)
	if err != nil {
		return identity{}, err
	}
	size := capacity.BlockSize
	if !supportedBlockSize(int64(size)) {
		return identity{}, fmt.Errorf("blocks of %d bytes are not supported, only powers of two from 512 to %d",
			size, maxBlockSize)
	}
	if capacity.LastLBA >= math.MaxInt64/scsi.LBA(size) {
		return identity{}, fmt.Errorf("the last block, %d, is beyond 8 EiB", capacity.LastLBA)
	}
	return identity{wwid, capacity}, nil
}

// wwid returns the unit's name, or "" if it has none.
func (u unit) wwid(ctx context.Context) (string, error) {
	page, err := u.vpd(ctx, scsi.PageIdentification)
	if unsupported(err) {
		return "", nil
	}
	if err != nil {
		return "", err
	}
	return scsi.ParseWWID(page)
}

// capacity sends the long READ CAPACITY or, to a unit that does not know it, the short one.
func (u unit) capacity(ctx context.Context) (scsi.Capacity, error) {
	var long scsi.Capacity
	err := u.report(ctx, scsi.ReadCapacity16(), long.Parse)
	if !unsupported(err) {
		return long, err
	}
	var short scsi.Capacity10
	if err := u.report(ctx, scsi.ReadCapacity10(), short.Parse); err != nil {
		return scsi.Capacity{}, err
	}
	if short.LastLBA == math.MaxUint32 {
		return scsi.Capacity{}, errors.New("the disk is too large for the only READ CAPACITY that it knows")
	}
	return scsi.Capacity(short), nil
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

// open describes and fences the unit, and returns it as a disk.
func (u unit) open(ctx context.Context) (*LUN, error) {
	l := u.newLUN()
	l.checked.Store(l.attentions.Load())
	d, err := u.describe(ctx, false)
	if err != nil {
		return nil, err
	}
	if err := l.fence(ctx, d.info.Vendor); err != nil {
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

// describe reads all that a session needs to know about a disk. For any other unit it returns errNotADisk.
// A unit that the port cannot reach counts as a disk only if it is known to be one.
func (u unit) describe(ctx context.Context, known bool) (*description, error) {
	var inquiry scsi.InquiryData
	err := u.report(ctx, scsi.Inquiry(scsi.InquiryLen), inquiry.Parse)
	if err != nil {
		return nil, err
	}
	if !inquiry.Peripheral.MayBeDisk() || !known && inquiry.Peripheral != scsi.PeripheralDisk {
		return nil, errNotADisk
	}
	u.state().missing.Store(false)
	d := new(description)
	d.id, err = u.identify(ctx)
	if err != nil {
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
	if limits.MaxTransfer != 0 {
		blocks = int(min(int64(blocks), int64(limits.MaxTransfer)))
	}
	d.maxUnmap = limits.MaxUnmap
	d.info = Info{
		Number: u.addr.Number(), WWID: d.id.wwid, Vendor: inquiry.Vendor, Product: inquiry.Product,
		Size: int64(d.id.capacity.LastLBA+1) * int64(blockSize), BlockSize: blockSize,
		MaxTransfer: blocks * blockSize,
		ReadOnly:    d.mode.WriteProtected, Discard: d.maxUnmap > 0,
	}
	return d, nil
}

// limits returns the block limits, with MaxUnmap zero unless UNMAP works.
func (u unit) limits(ctx context.Context, thin bool) (scsi.BlockLimits, error) {
	var limits scsi.BlockLimits
	pages, err := u.vpd(ctx, scsi.PageSupported)
	if unsupported(err) {
		return limits, nil
	}
	if err != nil {
		return limits, err
	}
	readIfListed := func(page scsi.Page, parse func([]byte) error) error {
		if !slices.Contains(pages, byte(page)) {
			return nil
		}
		body, err := u.vpd(ctx, page)
		if err != nil {
			return err
		}
		return parse(body)
	}
	if err := readIfListed(scsi.PageBlockLimits, limits.Parse); err != nil {
		return limits, err
	}
	provisioning := scsi.Provisioning{Unmap: thin} // the page is newer than UNMAP
	if err := readIfListed(scsi.PageProvisioning, provisioning.Parse); err != nil {
		return limits, err
	}
	if !thin || !provisioning.Unmap || limits.MaxUnmapExtents == 0 {
		limits.MaxUnmap = 0
	}
	return limits, nil
}
