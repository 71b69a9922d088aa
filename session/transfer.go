package session

import (
	"fmt"
	"io"
	"io/fs"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/srpinit/srpinit/internal/support/bufpool"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// parallelTransfers is our choice: the commands of one large call that are outstanding together.
const parallelTransfers = 8

type direction uint8

const (
	read direction = iota
	write
	writeFUA
)

// ReadAt implements [io.ReaderAt], for any offset and length. After an
// error other than [io.EOF] it returns 0, and p holds nothing of use.
func (l *LUN) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 {
		return 0, l.result(fmt.Errorf("read at offset %d: %w", offset, fs.ErrInvalid))
	}
	n := int(min(int64(len(p)), max(l.known.Load().info.Size-offset, 0)))
	if err := l.transfer(read, p[:n], offset); err != nil {
		return 0, l.result(err)
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

// WriteAt implements [io.WriterAt]. The data may sit in the target's cache until [LUN.Sync].
// After an error it returns 0, and any part of p may have been written.
//
// A partial block is read, changed and written back. That is safe against
// other calls in this session, but not against another writer of the block.
func (l *LUN) WriteAt(p []byte, offset int64) (int, error) {
	if l.s.cfg.WriteThrough {
		return l.WriteAtFUA(p, offset)
	}
	return l.write(write, p, offset)
}

// WriteAtFUA is like [LUN.WriteAt], but returns only when the data is durable.
func (l *LUN) WriteAtFUA(p []byte, offset int64) (int, error) {
	if l.known.Load().mode.FUA {
		return l.write(writeFUA, p, offset)
	}
	n, err := l.write(write, p, offset)
	if err != nil {
		return 0, err
	}
	if err := l.Sync(); err != nil {
		return 0, err
	}
	return n, nil
}

func (l *LUN) write(d direction, p []byte, offset int64) (int, error) {
	if err := l.checkWrite(offset, int64(len(p))); err != nil {
		return 0, l.result(err)
	}
	if err := l.transfer(d, p, offset); err != nil {
		return 0, l.result(err)
	}
	return len(p), nil
}

// transfer moves up to three pieces: part of a block, whole blocks, and part of a block.
func (l *LUN) transfer(d direction, p []byte, offset int64) error {
	if err := l.Err(); err != nil { // its block size may be invalid
		return err
	}
	size := l.known.Load().info.BlockSize
	for len(p) > 0 {
		var n int
		var err error
		within := int(offset % int64(size))
		if within != 0 || len(p) < size {
			n = min(len(p), size-within)
			err = l.partialBlock(d, p[:n], offset-int64(within), within)
		} else {
			n = len(p) / size * size
			err = l.wholeBlocks(d, p[:n], offset)
		}
		if err != nil {
			return err
		}
		p, offset = p[n:], offset+int64(n)
	}
	return nil
}

// partialBlock reads a block, and then copies part of it to p, or writes it back with p in it.
func (l *LUN) partialBlock(d direction, p []byte, blockOffset int64, within int) error {
	block := bufpool.Get(l.known.Load().info.BlockSize)
	defer block.Put()
	if d != read {
		l.rmwLock.Lock()
		defer l.rmwLock.Unlock()
	}
	if err := l.command(read, block.B, blockOffset); err != nil {
		return err
	}
	if d == read {
		copy(p, block.B[within:])
		return nil
	}
	copy(block.B[within:], p)
	return l.command(d, block.B, blockOffset)
}

// wholeBlocks moves p in as many commands as the transfer limit requires.
func (l *LUN) wholeBlocks(d direction, p []byte, offset int64) error {
	if d != read {
		l.rmwLock.RLock()
		defer l.rmwLock.RUnlock()
	}
	limit := l.known.Load().info.MaxTransfer
	if len(p) <= limit {
		return l.command(d, p, offset)
	}
	var group errgroup.Group
	var failed atomic.Bool
	group.SetLimit(parallelTransfers)
	for start := 0; start < len(p) && !failed.Load(); start += limit {
		part, at := p[start:min(start+limit, len(p))], offset+int64(start)
		group.Go(func() error {
			err := l.command(d, part, at)
			if err != nil {
				failed.Store(true)
			}
			return err
		})
	}
	return group.Wait()
}

// command runs one READ or WRITE.
func (l *LUN) command(d direction, p []byte, offset int64) error {
	r := l.request(d, p, offset)
	return l.move(&r)
}

func (l *LUN) request(d direction, p []byte, offset int64) request {
	known := l.known.Load()
	size := known.info.BlockSize
	extent := scsi.Extent{LBA: scsi.LBA(offset / int64(size)), Blocks: uint32(len(p) / size)}
	r := request{lun: l.addr, disk: l, data: p, out: d != read, cached: d == write && !known.mode.WriteThrough}
	r.transfer, r.began = true, l.s.age()
	if r.out {
		r.cdb = scsi.Write(extent, d == writeFUA)
	} else {
		r.cdb = scsi.Read(extent)
	}
	return r
}

// move runs a READ or WRITE. Even with status GOOD, it fails unless every byte has moved.
func (l *LUN) move(r *request) error {
	o, err := l.run(r)
	short := io.ErrUnexpectedEOF
	if r.out {
		short = io.ErrShortWrite
	}
	switch {
	case err != nil:
		return err
	case o.overrun:
		return fmt.Errorf("%v at block %d needed more than its %d bytes: %w",
			r.cdb.Opcode(), r.cdb.Extent().LBA, len(r.data), short)
	case o.moved != len(r.data):
		return fmt.Errorf("%v at block %d moved %d of %d bytes: %w",
			r.cdb.Opcode(), r.cdb.Extent().LBA, o.moved, len(r.data), short)
	}
	return nil
}
