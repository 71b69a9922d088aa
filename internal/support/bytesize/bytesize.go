// Package bytesize reads and prints sizes. Every prefix is binary, as in fio: 4k, 4KB and 4KiB are 4096.
package bytesize

import (
	"math"
	"strconv"
	"strings"

	"github.com/docker/go-units"
)

// Parse reads a size. One too large for an int64 gives the largest, with [strconv.ErrRange].
func Parse(s string) (int64, error) {
	s = strings.ToLower(strings.TrimSpace(s))
	if strings.HasSuffix(s, "i") { // Ki and Mi
		s += "b"
	}
	n, err := units.RAMInBytes(s)
	if err == nil && n < 0 {
		return math.MaxInt64, strconv.ErrRange
	}
	return n, err
}

// Format prints n for people, to four digits.
func Format(n int64) string {
	return units.CustomSize("%.4g %s", float64(n), 1024, []string{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"})
}
