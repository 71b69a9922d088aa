package target

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestOnlyLargeReadsWithinTheMappingSkipTheCopy(t *testing.T) {
	const mapped = 2 * maxTransfer
	path := filepath.Join(t.TempDir(), "disk.img")
	check.NoError(t, os.WriteFile(path, make([]byte, 2*mapped), 0o600))
	file, err := os.Open(path)
	check.NoError(t, err)
	d := Disk{file: file, mapped: mapFile(file, mapped)}
	defer func() { check.NoError(t, d.Close()) }()
	for _, tc := range []struct {
		offset, n int64
		copied    bool
	}{
		{0, minMappedRead, false},
		{512, maxTransfer, false},
		{mapped - minMappedRead, minMappedRead, false},
		{0, minMappedRead - 512, true},
		{mapped - 512, minMappedRead, true},
	} {
		buf := make([]byte, tc.n)
		data, sense := d.read(buf, tc.offset)
		check.That(t, sense == nil && len(data) == len(buf) && (&data[0] == &buf[0]) == tc.copied, "%+v is not so", tc)
	}
}
