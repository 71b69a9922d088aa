package disk

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/srpinit/srpinit/internal/initiator/channel"
	"github.com/srpinit/srpinit/internal/support/bufpool"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Our choices: the commands of one large call that are outstanding together.
const (
	parallelTransfers = 8
	// parallelSmallReads just fills a read window. More would wait, with a size that may be outdated by then.
	parallelSmallReads = 3
)

type direction uint8

const (
	read direction = iota
	write
	writeFUA
)

// ReadAt implements [io.ReaderAt], for any offset and length. After an
// error other than [io.EOF] it returns 0, and p holds nothing of use.
func (d *Disk) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 {
		return 0, d.result(fmt.Errorf("read at offset %d: %w", offset, fs.ErrInvalid))
	}
	n := int(min(int64(len(p)), max(d.known.Load().info.Size-offset, 0)))
	if err := d.transfer(read, queue{}, p[:n], offset); err != nil {
		return 0, d.result(err)
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

// WriteAt implements [io.WriterAt]. The data may sit in the target's cache until [Disk.Sync].
// After an error it returns 0, and any part of p may have been written.
//
// A partial block is read, changed and written back. That is safe against
// other calls on this disk, but not against another writer of the block.
func (d *Disk) WriteAt(p []byte, offset int64) (int, error) {
	if d.cfg.WriteThrough {
		return d.WriteAtFUA(p, offset)
	}
	return d.write(write, p, offset)
}

// WriteAtFUA is like [Disk.WriteAt], but returns only when the data is durable.
func (d *Disk) WriteAtFUA(p []byte, offset int64) (int, error) {
	if d.known.Load().mode.FUA {
		return d.write(writeFUA, p, offset)
	}
	n, err := d.write(write, p, offset)
	if err != nil {
		return 0, err
	}
	if err := d.Sync(); err != nil {
		return 0, err
	}
	return n, nil
}

func (d *Disk) write(dir direction, p []byte, offset int64) (int, error) {
	if err := d.checkWrite(offset, int64(len(p))); err != nil {
		return 0, d.result(err)
	}
	if err := d.transfer(dir, queue{}, p, offset); err != nil {
		return 0, d.result(err)
	}
	return len(p), nil
}

// transfer moves up to three pieces: part of a block, whole blocks, and part of a block.
func (d *Disk) transfer(dir direction, q queue, p []byte, offset int64) error {
	if err := d.Err(); err != nil { // its block size may be invalid
		return err
	}
	size := d.known.Load().info.BlockSize
	for len(p) > 0 {
		var n int
		var err error
		within := int(offset % int64(size))
		if within != 0 || len(p) < size {
			n = min(len(p), size-within)
			err = d.partialBlock(dir, p[:n], offset-int64(within), within)
		} else {
			n = len(p) / size * size
			err = d.wholeBlocks(dir, q, p[:n], offset)
		}
		if err != nil {
			return err
		}
		p, offset = p[n:], offset+int64(n)
	}
	return nil
}

// partialBlock reads a block, and then copies part of it to p, or writes it back with p in it.
func (d *Disk) partialBlock(dir direction, p []byte, blockOffset int64, within int) error {
	block := bufpool.Get(d.known.Load().info.BlockSize)
	defer block.Put()
	if dir != read {
		blocks := d.blocksOf(blockOffset, int64(len(block.B)))
		d.blocks.lock(blocks)
		defer d.blocks.unlock(blocks)
	}
	if err := d.command(read, queue{}, block.B, blockOffset); err != nil {
		return err
	}
	if dir == read {
		copy(p, block.B[within:])
		return nil
	}
	copy(block.B[within:], p)
	return d.command(dir, queue{}, block.B, blockOffset)
}

// wholeBlocks moves p in as many commands as the limits of the disk and its paths require.
func (d *Disk) wholeBlocks(dir direction, q queue, p []byte, offset int64) error {
	if dir != read {
		blocks := d.shareBlocksOf(offset, int64(len(p)))
		defer d.blocks.unshare(blocks)
	}
	limit := d.largestCommand(dir)
	if len(p) <= limit {
		return d.command(dir, q, p, offset)
	}
	var group errgroup.Group
	var failed atomic.Bool
	group.SetLimit(parallelTransfers)
	if dir == read && limit < d.known.Load().info.MaxTransfer {
		group.SetLimit(parallelSmallReads)
	}
	for len(p) > 0 && !failed.Load() {
		part, at := p[:min(limit, len(p))], offset
		group.Go(func() error {
			err := d.command(dir, q, part, at)
			if err != nil {
				failed.Store(true)
			}
			return err
		})
		p, offset = p[len(part):], offset+int64(len(part))
		limit = d.largestCommand(dir)
	}
	return group.Wait()
}

// largestCommand returns the most bytes for one command now. A path that is new or congested may take only few.
func (d *Disk) largestCommand(dir direction) int {
	info := &d.known.Load().info
	limit := info.MaxTransfer
	for _, p := range *d.paths.Load() {
		link := p.n.Link()
		if link == nil {
			continue
		}
		if largest := link.LargestTransfer(dir != read); largest < limit && p.ready() && d.inUse(p) {
			limit = max(largest/info.BlockSize, 1) * info.BlockSize
		}
	}
	return limit
}

// blocksOf returns the blocks that a range of bytes touches.
func (d *Disk) blocksOf(offset, length int64) span {
	size := int64(d.known.Load().info.BlockSize)
	return span{scsi.LBA(offset / size), scsi.LBA((offset + length + size - 1) / size)}
}

// shareBlocksOf waits for a share of the lock on the blocks that a range of bytes touches, and returns them.
func (d *Disk) shareBlocksOf(offset, length int64) span {
	blocks := d.blocksOf(offset, length)
	_ = d.blocks.share(context.Background(), blocks) // that context never ends
	return blocks
}

// command runs one READ or WRITE.
func (d *Disk) command(dir direction, q queue, p []byte, offset int64) error {
	r := d.request(dir, q, p, offset)
	return d.move(&r)
}

func (d *Disk) request(dir direction, q queue, p []byte, offset int64) request {
	known := d.known.Load()
	size := known.info.BlockSize
	extent := scsi.Extent{LBA: scsi.LBA(offset / int64(size)), Blocks: uint32(len(p) / size)}
	r := request{
		Task: channel.Task{CDB: scsi.Read(extent), Data: p, Out: dir != read},
		span: spanOf(extent), writes: dir != read, cached: dir == write && !known.mode.WriteThrough,
		transfer: true, began: d.age(), queue: q,
	}
	if r.Out {
		r.CDB = scsi.Write(extent, dir == writeFUA)
	}
	return r
}

// move runs a request that has an extent. Even with status GOOD, it fails unless every byte has moved.
func (d *Disk) move(r *request) error {
	var s search
	o, err := d.run(context.Background(), &s, r, nil)
	if err == nil {
		err = r.shortfall(&o)
	}
	return blame(s.last, err)
}

// shortfall fails unless a request that has succeeded has moved exactly its buffer.
func (r *request) shortfall(o *reply) error {
	short := io.ErrUnexpectedEOF
	if r.Out {
		short = io.ErrShortWrite
	}
	switch {
	case o.Overrun > 0:
		return fmt.Errorf("%v at block %d needed more than its %d bytes: %w",
			r.CDB.Opcode(), r.span.first, len(r.Data), short)
	case o.Moved != len(r.Data):
		return fmt.Errorf("%v at block %d moved %d of %d bytes: %w",
			r.CDB.Opcode(), r.span.first, o.Moved, len(r.Data), short)
	}
	return nil
}

func (d *Disk) checkWrite(offset, length int64) error {
	info := &d.known.Load().info
	if info.ReadOnly {
		return fmt.Errorf("write-protected: %w", fs.ErrPermission)
	}
	if offset < 0 || length < 0 || length > info.Size-offset {
		return fmt.Errorf("%d bytes at offset %d are outside its %d: %w", length, offset, info.Size, fs.ErrInvalid)
	}
	return nil
}
