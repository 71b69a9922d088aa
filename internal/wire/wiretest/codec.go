package wiretest

import (
	"errors"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire"
)

// Codec is a pointer to a message.
type Codec[T any] interface {
	*T
	Parse([]byte) error
	Append([]byte) []byte
}

// Golden checks that b decodes to want, and that it does not when cut anywhere before least bytes.
func Golden[T any, P Codec[T]](t testing.TB, b []byte, least int, want T) {
	t.Helper()
	var got T
	check.NoError(t, P(&got).Parse(b))
	check.DeepEqual(t, got, want)
	for n := range least {
		check.ErrorIs(t, P(new(T)).Parse(b[:n:n]), wire.ErrTruncated)
	}
}

// Exact is Golden, and also checks that want encodes to the first least bytes of b.
func Exact[T any, P Codec[T]](t testing.TB, b []byte, least int, want T) {
	t.Helper()
	Golden[T, P](t, b, least, want)
	check.DeepEqual(t, P(&want).Append(nil), b[:least])
}

// Stable checks any input: it is refused with one of the two errors, or what
// it decodes to is encoded and decoded again without change.
func Stable[T any, P Codec[T]](t testing.TB, b []byte) {
	t.Helper()
	var first, second T
	if err := P(&first).Parse(b[:len(b):len(b)]); err != nil {
		check.That(t, errors.Is(err, wire.ErrTruncated) || errors.Is(err, wire.ErrMalformed), "%T: %v", first, err)
		return
	}
	encoded := P(&first).Append(nil)
	check.NoError(t, P(&second).Parse(encoded))
	check.DeepEqual(t, second, first)
}
