// Package kernelargs splits a kernel command line, and reads the words that describe the network.
// It takes the syntax of the kernel, klibc and dracut.
package kernelargs

import (
	"fmt"
	"slices"
	"strings"
	"unicode"
)

// maxLine is our choice, far above what kernels take.
const maxLine = 64 << 10

// Word is one parameter, as it was written.
type Word string

// Cut returns the word's key and value without quotes. keyed says that it has an equals sign.
func (w Word) Cut() (key, value string, keyed bool) {
	return strings.Cut(strings.ReplaceAll(string(w), `"`, ""), "=")
}

// isUnclosed reports whether the word opens a quote that it does not close. It then runs to the end of the line.
func (w Word) isUnclosed() bool { return strings.Count(string(w), `"`)%2 == 1 }

// QuoteError says that a word opens a quote, and so has swallowed the rest of the line.
type QuoteError struct{ Word Word }

func (e *QuoteError) Error() string { return fmt.Sprintf("the quote in %.64q is not closed", e.Word) }

// Swallowed returns the words that the rest of the line would be without its quotes.
func (e *QuoteError) Swallowed() []Word {
	words, _ := Split(strings.ReplaceAll(string(e.Word), `"`, "")) // it has no quote, and is no longer than before
	return words
}

// Split splits a line as the kernel does, and leaves out the words that are init's.
// With a [QuoteError], it returns the words before that quote.
// u-root's parser drops repeated keys, and panics on a lone quote.
func Split(line string) (words []Word, err error) {
	if len(line) > maxLine {
		return nil, fmt.Errorf("the kernel command line has %d bytes, and the limit is %d", len(line), maxLine)
	}
	quoted := false
	for _, field := range strings.FieldsFunc(strings.TrimSpace(line), func(r rune) bool {
		quoted = quoted != (r == '"')
		return !quoted && unicode.IsSpace(r)
	}) {
		words = append(words, Word(field))
	}
	if i := slices.Index(words, "--"); i >= 0 {
		words = words[:i]
	}
	if i := slices.IndexFunc(words, Word.isUnclosed); i >= 0 {
		return words[:i], fmt.Errorf("the kernel command line: %w", &QuoteError{words[i]})
	}
	return words, nil
}
