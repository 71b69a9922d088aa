package textwrap_test

import (
	"io"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/support/textwrap"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestFill(t *testing.T) {
	for _, c := range []struct{ prefix, text, want string }{
		{"Next: ", "", "Next:\n"},
		{"Next: ", "fits to the en", "Next: fits to the en\n"},
		{"Next: ", "fits to the end", "Next: fits to the\n      end\n"},
		{"Next: ", "éééé éééé éééé", "Next: éééé éééé éééé\n"},
		{"Next: ", "Please run `a b c`.", "Next: Please run\n      `a b c`.\n"},
		{"Next: ", "Now try --set a=1 too", "Next: Now try\n      --set a=1 too\n"},
		{"Next: ", "a lone ` does no harm", "Next: a lone ` does\n      no harm\n"},
		{"Next: ", "0123456789abcdef01 is it", "Next:\n  0123456789abcdef01\n      is it\n"},
		{"", "0123456789abcdef012345 is it", "0123456789abcdef012345\nis it\n"},
	} {
		check.Equal(t, textwrap.Fill(c.prefix, c.text, 20), c.want)
	}
}

func TestWidth(t *testing.T) {
	check.Equal(t, textwrap.Width(io.Discard), 100)
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		t.Skip("there is no pseudo-terminal:", err)
	}
	defer terminal.Close()
	for columns, want := range map[uint16]int{0: 100, 10: 40, 80: 80, 200: 100} {
		check.NoError(t, unix.IoctlSetWinsize(int(terminal.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Col: columns}))
		check.Equal(t, textwrap.Width(terminal), want)
	}
}
