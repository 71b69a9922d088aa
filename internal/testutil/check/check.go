// Package check holds the assertions that the tests share. Each stops its test on failure.
package check

import (
	"errors"
	"net/netip"
	"strings"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

// T is the part of a test that the assertions use. Property tests have it too.
type T interface {
	Helper()
	Fatalf(format string, args ...any)
}

// That asserts a condition.
func That(t T, holds bool, format string, args ...any) {
	t.Helper()
	if !holds {
		t.Fatalf(format, args...)
	}
}

// NoError asserts that err is nil.
func NoError(t T, err error) {
	t.Helper()
	That(t, err == nil, "unexpected error: %v", err)
}

// ErrorIs asserts that err wraps want.
func ErrorIs(t T, err, want error) {
	t.Helper()
	That(t, errors.Is(err, want), "got error %v, want %v", err, want)
}

// ErrorAs asserts that err wraps an E, and returns it.
func ErrorAs[E error](t T, err error) E {
	t.Helper()
	e, ok := errors.AsType[E](err)
	That(t, ok, "got error %v, want a %T", err, e)
	return e
}

// ErrorHas asserts that err's text contains part.
func ErrorHas(t T, err error, part string) {
	t.Helper()
	That(t, err != nil && strings.Contains(err.Error(), part), "got error %v, want one with %q", err, part)
}

// Equal asserts that got == want.
func Equal[V comparable](t T, got, want V) {
	t.Helper()
	That(t, got == want, "got %+v, want %+v", got, want)
}

// DeepEqual asserts that got and want have equal contents. Nil and empty are equal.
func DeepEqual[V any](t T, got, want V) {
	t.Helper()
	diff := cmp.Diff(want, got, cmpopts.EquateEmpty(), cmpopts.EquateComparable(netip.Addr{}, netip.AddrPort{}))
	That(t, diff == "", "mismatch (-want +got):\n%s", diff)
}
