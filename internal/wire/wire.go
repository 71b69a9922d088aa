// Package wire holds what the codecs below it share. The codecs do no I/O and read no clock.
// A decoded slice aliases the input unless its documentation says otherwise.
package wire

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"unicode"
)

// Every decoding error wraps one of these.
var (
	ErrTruncated = errors.New("truncated")
	ErrMalformed = errors.New("malformed")
)

// Need returns ErrTruncated, naming what, unless b holds n bytes.
func Need(what string, b []byte, n int) error {
	if len(b) >= n {
		return nil
	}
	return fmt.Errorf("%s: %d of %d bytes: %w", what, len(b), n, ErrTruncated)
}

// Extend appends n zero bytes to b and returns the whole and the new part.
func Extend(b []byte, n int) (whole, part []byte) {
	whole = append(b, make([]byte, n)...) //nolint:gocritic // the caller takes whole in b's place
	return whole, whole[len(b):]
}

// Bit returns mask if set, and otherwise zero.
func Bit(set bool, mask byte) byte {
	if set {
		return mask
	}
	return 0
}

// Text decodes a padded text field into a string that is safe to print.
func Text(field []byte) string {
	field, _, _ = bytes.Cut(field, []byte{0})
	return Printable(strings.Trim(string(field), " "))
}

// Printable replaces control characters and invalid UTF-8 with U+FFFD.
func Printable(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return unicode.ReplacementChar
	}, s)
}

// Line is [Printable] for a message that may have several lines and must take one, as in a log.
// It joins them with blanks around a bar, so that a name at the end of one can be copied.
func Line(message string) string {
	var lines []string
	for line := range strings.Lines(message) {
		line = strings.Trim(line, " \t\n")
		if line != "" {
			lines = append(lines, Printable(line))
		}
	}
	return strings.Join(lines, " | ")
}
