package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Our choices.
const (
	maxLUNs       = 16384
	parallelScans = 8
	maxBlockSize  = 64 << 10
)

// LUNs returns the session's disks in order of number: all, or those of the given numbers that
// exist. It skips units that are not disks. One that cannot be read hides no other: the rest are
// returned together with an error that names it.
func (s *Session) LUNs(ctx context.Context, numbers ...uint64) ([]*LUN, error) {
	addrs, err := s.reportLUNs(ctx)
	if err != nil {
		return nil, err
	}
	if len(numbers) > 0 {
		addrs = slices.DeleteFunc(addrs, func(a scsi.LUN) bool { return !slices.Contains(numbers, a.Number()) })
	}
	luns, errs := make([]*LUN, len(addrs)), make([]error, len(addrs))
	var group errgroup.Group
	group.SetLimit(parallelScans)
	for i, addr := range addrs {
		group.Go(func() error {
			l, err := unit{s, addr}.open(ctx)
			if luns[i] = l; err != nil && !errors.Is(err, errNotADisk) {
				errs[i] = fmt.Errorf("LUN %d: %w", addr.Number(), err)
			}
			return nil
		})
	}
	_ = group.Wait() // errs has them all
	if err := cmp.Or(s.Err(), context.Cause(ctx)); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(luns, func(l *LUN) bool { return l == nil }), errors.Join(errs...)
}

func (s *Session) reportLUNs(ctx context.Context) ([]scsi.LUN, error) {
	var list scsi.LUNList
	for room := 255; ; room = maxLUNs {
		n := scsi.LUNListLen(room)
		err := unit{s: s}.report(ctx, scsi.ReportLUNs(uint32(n)), list.Parse)
		switch {
		case err != nil:
			return nil, err
		case list.Total > maxLUNs:
			return nil, fmt.Errorf("the target has %d LUNs, and the limit is %d", list.Total, maxLUNs)
		case list.Total > room:
			continue
		case len(list.LUNs) < list.Total:
			return nil, fmt.Errorf("the target lists %d of its %d LUNs", len(list.LUNs), list.Total)
		}
		slices.SortFunc(list.LUNs, func(a, b scsi.LUN) int { return cmp.Compare(a.Number(), b.Number()) })
		return slices.Compact(list.LUNs), nil
	}
}

// unit asks a logical unit about itself.
type unit struct {
	s    *Session
	addr scsi.LUN
}

var errNotADisk = errors.New("not a disk")

// report runs a command that returns data, and hands parse only what the target really sent.
func (u unit) report(ctx context.Context, cdb scsi.CDB, parse func([]byte) error) error {
	r := request{lun: u.addr, cdb: cdb, data: make([]byte, cdb.AllocationLen())}
	o, err := u.s.execute(ctx, &r, nil)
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
	case size < 512 || size > maxBlockSize || size&(size-1) != 0:
		err = fmt.Errorf("blocks of %d bytes are not supported, only powers of two from 512 to %d", size, maxBlockSize)
	case c.LastLBA >= math.MaxInt64/scsi.LBA(size):
		err = fmt.Errorf("the last block, %d, is beyond 8 EiB", c.LastLBA)
	}
	return id, err
}

func (u unit) open(ctx context.Context) (*LUN, error) {
	l := &LUN{unit: u, patching: newRWLock(), checking: newRWLock()}
	l.checked.Store(u.s.attentions.Load())
	var inquiry scsi.InquiryData
	err := u.report(ctx, scsi.Inquiry(scsi.InquiryLen), inquiry.Parse)
	if err != nil {
		return nil, err
	}
	if inquiry.Peripheral != scsi.PeripheralDisk {
		return nil, errNotADisk
	}
	if l.id, err = u.identify(ctx); err != nil {
		return nil, err
	}
	// Without mode data we assume the safe case: a write cache, and no FUA.
	if err := u.report(ctx, scsi.ModeSenseCaching(192), l.mode.Parse); err != nil && !unsupported(err) {
		return nil, err
	}
	limits, err := u.limits(ctx, l.id.capacity.Thin)
	if err != nil {
		return nil, err
	}
	blockSize := int(l.id.capacity.BlockSize)
	blocks := max(u.s.cfg.MaxTransfer/blockSize, 1)
	l.maxUnmap = limits.MaxUnmap
	l.info = Info{
		Number: u.addr.Number(), WWID: l.id.wwid, Vendor: inquiry.Vendor, Product: inquiry.Product,
		Size: int64(l.id.capacity.LastLBA+1) * int64(blockSize), BlockSize: blockSize,
		MaxTransfer: int(min(int64(blocks), int64(cmp.Or(limits.MaxTransfer, math.MaxUint32)))) * blockSize,
		ReadOnly:    l.mode.WriteProtected, Discard: l.maxUnmap > 0,
	}
	return l, nil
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
