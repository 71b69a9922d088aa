package disk

import (
	"context"
	"errors"
	"fmt"

	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/internal/support/bufpool"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Discard tells the disk that the whole blocks within a range are unused. What they read as
// afterwards is up to the disk. Without [Info.Discard] it returns [errors.ErrUnsupported].
func (d *Disk) Discard(offset, length int64) error {
	if err := d.checkWrite(offset, length); err != nil {
		return d.result(err)
	}
	known, err := d.described()
	if err != nil {
		return d.result(err)
	}
	if !known.info.Discard {
		return d.result(fmt.Errorf("discard: %w", errors.ErrUnsupported))
	}
	return d.result(d.eachExtent(offset, length, int64(known.block.MaxUnmap), func(e scsi.Extent) error {
		list := (&scsi.UnmapList{Extents: []scsi.Extent{e}}).Append(nil)
		task := channel.Task{CDB: scsi.Unmap(uint16(len(list))), Data: list, Out: true}
		var s search
		_, err := d.run(context.Background(), &s, &request{Task: task, span: spanOf(e), writes: true}, nil)
		return blame(s.last, err)
	}))
}

// eachExtent changes the whole blocks within a range, at most that many at a time.
func (d *Disk) eachExtent(offset, length, most int64, change func(scsi.Extent) error) error {
	size := int64(d.Info().BlockSize)
	blocks := d.shareBlocksOf(offset, length)
	defer d.blocks.unshare(blocks)
	for lba, end := (offset+size-1)/size, (offset+length)/size; lba < end; {
		n := min(end-lba, most)
		if err := change(scsi.Extent{LBA: scsi.LBA(lba), Blocks: uint32(n)}); err != nil {
			return err
		}
		lba += n
	}
	return nil
}

// WriteZeroes is like [Disk.WriteAt] with that many zeroes. With unmap, the disk may free their blocks.
// It sends the zeroes only where the disk cannot make them itself.
func (d *Disk) WriteZeroes(offset, length int64, unmap bool) error {
	if err := d.checkWrite(offset, length); err != nil {
		return d.result(err)
	}
	if err := d.writeZeroes(offset, length, unmap); err != nil {
		return d.result(err)
	}
	if d.cfg.WriteThrough && length > 0 {
		return d.Sync()
	}
	return nil
}

func (d *Disk) writeZeroes(offset, length int64, unmap bool) error {
	known, err := d.described()
	if err != nil {
		return err
	}
	size := int64(known.info.BlockSize)
	head := min((size-offset%size)%size, length)
	whole := (length - head) / size * size
	if known.block.MaxWriteSame == 0 || d.noWriteSame.Load() || whole == 0 {
		return d.sendZeroes(offset, length)
	}
	err = d.writeSame(known, offset+head, whole, unmap && known.unmapsZeroes)
	if unsupported(err) { // Linux's target states a limit even for a backend that lacks the command
		d.noWriteSame.Store(true)
		return d.sendZeroes(offset, length)
	}
	if err != nil {
		return err
	}
	if err := d.sendZeroes(offset, head); err != nil {
		return err
	}
	return d.sendZeroes(offset+head+whole, length-head-whole)
}

func (d *Disk) writeSame(known *description, offset, length int64, unmap bool) error {
	block := make([]byte, known.info.BlockSize)
	return d.eachExtent(offset, length, int64(known.block.MaxWriteSame), func(e scsi.Extent) error {
		return d.move(&request{
			Task: channel.Task{CDB: scsi.WriteSame(e, unmap), Data: block, Out: true},
			span: spanOf(e), writes: true, cached: !known.mode.WriteThrough,
		})
	})
}

// sendZeroes uses plain writes. All but the first start at a multiple of the transfer limit.
func (d *Disk) sendZeroes(offset, length int64) error {
	if length == 0 {
		return nil
	}
	limit := int64(d.Info().MaxTransfer)
	zeroes := bufpool.Get(int(min(length, limit)))
	defer zeroes.Put()
	clear(zeroes.B)
	for end := offset + length; offset < end; {
		n := min(end-offset, limit-offset%limit)
		if err := d.transfer(write, queue{}, zeroes.B[:n], offset); err != nil {
			return err
		}
		offset += n
	}
	return nil
}
