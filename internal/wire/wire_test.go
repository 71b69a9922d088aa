package wire_test

import (
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire"
)

func TestText(t *testing.T) {
	for field, want := range map[string]string{
		"  LIO-ORG \x00junk": "LIO-ORG",
		"a\x1b[2Jb\r\n\tc":   "a\ufffd[2Jb\ufffd\ufffd\ufffdc",
		"\x9b31m \xff":       "\ufffd31m \ufffd",
		"\u009b\u202eé":      "\ufffd\ufffdé",
	} {
		check.Equal(t, wire.Text([]byte(field)), want)
	}
}

func FuzzText(f *testing.F) {
	f.Add([]byte("a\x1b\xc2\x9b"))
	f.Fuzz(func(t *testing.T, b []byte) {
		s := wire.Text(b)
		check.That(t, utf8.ValidString(s) && !strings.ContainsFunc(s, unicode.IsControl), "%q is not printable", s)
	})
}
