package wire_test

import (
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire"
)

func TestLineKeepsNamesApartAndTextHarmless(t *testing.T) {
	check.Equal(t, wire.Line("Add 0x01\n  or 0x02\n\n"), "Add 0x01 | or 0x02")
	check.Equal(t, wire.Line("a\x1b[2J\rb\xff"), "a\uFFFD[2J\uFFFDb\uFFFD")
}
