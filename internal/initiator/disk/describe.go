package disk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/srpinit/srpinit/internal/lunstat"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Our choices.
const (
	// maxBlockSize is the most that Linux's block layer takes.
	maxBlockSize = 64 << 10
	// maxZeroBytes keeps a WRITE SAME far below a command's timeout.
	maxZeroBytes = 32 << 20
	modeLen      = 192
)

func supportedBlockSize(size int64) bool {
	return size >= 512 && size <= maxBlockSize && size&(size-1) == 0
}

// names is the body of a unit's identification page. It is empty if the unit has none.
type names []byte

func (n names) wwid() string {
	wwid, _ := scsi.ParseWWID(n) // [unit.names] has checked it
	return wwid
}

// OtherWWID returns the disk's second name, if Linux and the first release name it differently. Otherwise it is "".
func (d *Disk) OtherWWID() string {
	known := d.known.Load()
	if linux := known.names.wwid(); linux != known.info.WWID {
		return linux
	}
	if former := scsi.FormerWWID(known.names); former != known.info.WWID {
		return former
	}
	return ""
}

// description is all that is known of a disk, or of what one path shows of it. It is replaced, never changed.
type description struct {
	info     Info
	names    names
	capacity scsi.Capacity
	tpgs     scsi.TPGS
	mode     scsi.Mode
	// modeReserved says that a reservation hid the mode data.
	modeReserved bool
	// block has MaxUnmap and MaxWriteSame zero unless those commands work.
	block scsi.BlockLimits
	// unmapsZeroes says that WRITE SAME can free blocks, which then read as zeroes.
	unmapsZeroes bool
	// partial says that it has only info, and the size in capacity.
	partial bool
}

func (d *description) limits() Limits {
	size := d.info.BlockSize
	physical := size << d.capacity.PhysicalShift
	limits := Limits{
		PhysicalBlockSize: physical,
		MinimalTransfer:   max(int(d.block.OptimalGranularity)*size, physical),
		WriteZeroes:       d.block.MaxWriteSame > 0,
	}
	if physical > 0 {
		limits.Alignment = int(d.capacity.LowestAligned) * size % physical
	}
	// Units state nonsense here. A size that is no multiple of the physical block would misalign a file system.
	// Linux's target states one above its own maximum for a file with large blocks.
	optimal := int64(d.block.OptimalTransfer) * int64(size)
	allowed := d.block.MaxTransfer == 0 || d.block.OptimalTransfer <= d.block.MaxTransfer
	if allowed && optimal <= math.MaxInt32 && optimal%int64(physical) == 0 {
		limits.OptimalTransfer = int(optimal)
	}
	return limits
}

// clash returns an error that wraps [ErrChanged] unless a unit is the disk d, which may have grown.
func (d *description) clash(now names, capacity scsi.Capacity) error {
	was := d.capacity
	switch {
	case !scsi.HasWWID(now, d.info.WWID) || capacity.BlockSize != was.BlockSize:
		return fmt.Errorf("%w: it was %s and is %s", ErrChanged, identity(d.info.WWID, was), identity(now.wwid(), capacity))
	case capacity.LastLBA < was.LastLBA:
		return fmt.Errorf("%w: %w from %d to %d blocks of %d bytes",
			ErrChanged, lunstat.ErrShrunk, was.LastLBA+1, capacity.LastLBA+1, capacity.BlockSize)
	}
	return nil
}

func identity(wwid string, c scsi.Capacity) string {
	return fmt.Sprintf("%q with %d blocks of %d bytes", wwid, c.LastLBA+1, c.BlockSize)
}

// narrow returns what holds on both of two paths. The disk is writable if it is so on either.
func (d *description) narrow(other *description) *description {
	both := *d
	both.info.MaxTransfer = min(d.info.MaxTransfer, other.info.MaxTransfer)
	both.info.ReadOnly = d.info.ReadOnly && other.info.ReadOnly
	both.info.Discard = d.info.Discard && other.info.Discard
	both.mode.FUA = d.mode.FUA && other.mode.FUA
	both.mode.WriteThrough = d.mode.WriteThrough && other.mode.WriteThrough
	both.block.MaxUnmap = min(d.block.MaxUnmap, other.block.MaxUnmap)
	both.block.MaxWriteSame = min(d.block.MaxWriteSame, other.block.MaxWriteSame)
	both.unmapsZeroes = d.unmapsZeroes && other.unmapsZeroes
	return &both
}

// inquire returns errNotADisk for any other unit.
// A unit that the port cannot reach counts as a disk only if it is known to be one.
func (u unit) inquire(ctx context.Context, known bool) (scsi.InquiryData, error) {
	var inquiry scsi.InquiryData
	if err := u.report(ctx, scsi.Inquiry(scsi.InquiryLen), inquiry.Parse); err != nil {
		return inquiry, err
	}
	if !inquiry.Peripheral.MayBeDisk() || !known && inquiry.Peripheral != scsi.PeripheralDisk {
		return inquiry, errNotADisk
	}
	return inquiry, nil
}

func (u unit) names(ctx context.Context) (names, error) {
	page, err := u.vpd(ctx, scsi.PageIdentification)
	if unsupported(err) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	_, err = scsi.ParseWWID(page)
	return page, err
}

// capacity fails if srpinit cannot use a disk of that shape.
func (u unit) capacity(ctx context.Context) (scsi.Capacity, error) {
	capacity, err := u.readCapacity(ctx)
	size := capacity.BlockSize
	switch {
	case err != nil:
	case !supportedBlockSize(int64(size)):
		err = fmt.Errorf("blocks of %d bytes are not supported, only powers of two from 512 to %d", size, maxBlockSize)
	case capacity.LastLBA >= math.MaxInt64/scsi.LBA(size):
		err = fmt.Errorf("the last block, %d, is beyond 8 EiB", capacity.LastLBA)
	}
	return capacity, err
}

// readCapacity sends the long READ CAPACITY or, to a unit that does not know it, the short one.
func (u unit) readCapacity(ctx context.Context) (scsi.Capacity, error) {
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

// describe reads all that there is to know about a disk. With an error, it returns as much as it has read.
func (u unit) describe(ctx context.Context, cfg Config, known bool) (*description, error) {
	d := &description{info: Info{Number: u.addr.Number()}}
	inquiry, err := u.inquire(ctx, known)
	if err != nil {
		return d, err
	}
	d.info.Vendor, d.info.Product, d.tpgs = inquiry.Vendor, inquiry.Product, inquiry.TPGS
	d.names, err = u.names(ctx)
	if err != nil {
		return d, err
	}
	d.info.WWID = d.names.wwid()
	d.capacity, err = u.capacity(ctx)
	if err != nil {
		return d, err
	}
	// Without mode data we assume the safe case: a write cache, and no FUA.
	err = u.report(ctx, scsi.ModeSenseCaching(modeLen), d.mode.Parse)
	d.modeReserved = reserved(err)
	if err != nil && !unsupported(err) && !d.modeReserved {
		return d, err
	}
	if err := u.readLimits(ctx, d); err != nil {
		return d, err
	}
	blockSize := int(d.capacity.BlockSize)
	blocks := max(cfg.maxTransfer()/blockSize, 1)
	if d.block.MaxTransfer != 0 {
		blocks = int(min(int64(blocks), int64(d.block.MaxTransfer)))
	}
	d.info.Size, d.info.BlockSize = int64(d.capacity.LastLBA+1)*int64(blockSize), blockSize
	d.info.MaxTransfer = blocks * blockSize
	d.info.ReadOnly, d.info.Discard = d.mode.WriteProtected, d.block.MaxUnmap > 0
	return d, nil
}

// readLimits fills in the block limits of d, which has its capacity.
func (u unit) readLimits(ctx context.Context, d *description) error {
	pages, err := u.vpd(ctx, scsi.PageSupported)
	if unsupported(err) {
		return nil
	}
	if err != nil {
		return err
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
	if err := readIfListed(scsi.PageBlockLimits, d.block.Parse); err != nil {
		return err
	}
	thin := d.capacity.Thin
	provisioning := scsi.Provisioning{Unmap: thin} // the page is newer than UNMAP
	if err := readIfListed(scsi.PageProvisioning, provisioning.Parse); err != nil {
		return err
	}
	if !thin || !provisioning.Unmap || d.block.MaxUnmapExtents == 0 {
		d.block.MaxUnmap = 0
	}
	if most := uint64(maxZeroBytes / d.capacity.BlockSize); d.block.MaxWriteSame > 0 || provisioning.WriteSame {
		d.block.MaxWriteSame = min(cmp.Or(d.block.MaxWriteSame, math.MaxUint16), most)
	}
	// Linux's target takes the UNMAP bit for a discard, whatever the blocks then hold.
	d.unmapsZeroes = thin && provisioning.WriteSame && d.capacity.ReadsZeroes
	return nil
}
