package target_test

import (
	"bytes"
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/testbed"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

const largeRead = 256 << 10

var largeExtent = scsi.Extent{LBA: 1, Blocks: largeRead / 512} // it starts and ends within a page

// serveMemory serves an empty file in tmpfs.
func serveMemory(t *testing.T, b *testbed.Bed) (*os.File, channel) {
	t.Helper()
	fd, err := unix.MemfdCreate("disk", unix.MFD_CLOEXEC)
	check.NoError(t, err)
	file := os.NewFile(uintptr(fd), fmt.Sprint("/proc/self/fd/", fd))
	check.NoError(t, file.Truncate(2*largeRead))
	disk, err := target.OpenDisk(file.Name(), target.DiskOptions{BlockSize: 512})
	check.NoError(t, err)
	t.Cleanup(func() {
		check.NoError(t, disk.Close())
		check.NoError(t, file.Close())
	})
	b.Serve(target.Config{}, disk)
	return file, dial(t, b)
}

func TestALargeReadSeesEachWrite(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		_, ch := serveMemory(t, b)
		for range 2 {
			want, got := testbed.Random(largeRead), make([]byte, largeRead)
			check.Equal(t, ch.run(t, 0, scsi.Write(largeExtent, false), true, want).Status, scsi.Good)
			check.Equal(t, ch.run(t, 0, scsi.Read(largeExtent), false, got[:4097], got[4097:]).Status, scsi.Good)
			check.That(t, bytes.Equal(got, want), "the data differs")
		}
	})
}

func TestALargeReadLeavesHolesEmpty(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		file, ch := serveMemory(t, b)
		got := testbed.Random(largeRead)
		check.Equal(t, ch.run(t, 0, scsi.Read(largeExtent), false, got).Status, scsi.Good)
		check.That(t, bytes.Equal(got, make([]byte, largeRead)), "a hole is not zero")
		var stat unix.Stat_t
		check.NoError(t, unix.Fstat(int(file.Fd()), &stat))
		check.Equal(t, stat.Blocks, 0)
	})
}

func TestALargeReadOfAShortenedFileIsAMediumError(t *testing.T) {
	testbed.Run(t, func(t *testing.T, b *testbed.Bed) {
		file, ch := serveMemory(t, b)
		_, err := file.Write(testbed.Random(2 * largeRead))
		check.NoError(t, err)
		for _, size := range []int64{512 + largeRead - 1, largeRead / 2} {
			check.NoError(t, file.Truncate(size))
			var sense scsi.Sense
			check.NoError(t, sense.Parse(ch.run(t, 0, scsi.Read(largeExtent), false, make([]byte, largeRead)).Sense))
			check.Equal(t, sense.Code, scsi.ReadError)
		}
	})
}
