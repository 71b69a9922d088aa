package errcode

import "errors"

// Skip is why a path was left out on purpose. A skip travels among the failures of a login, but is not one.
type Skip int

// The reasons for a skip.
const (
	// NotSkipped is a real failure.
	NotSkipped Skip = iota
	// Denied is a service that no rule allows.
	Denied
	// Suppressed is a path that an operator has logged out, and that is to stay so.
	Suppressed
	// Drained is a path whose local port or target port an operator has drained.
	Drained
)

// Skipped marks err as the report of a skip. [Wrap] turns it into a failure again.
func Skipped(why Skip, err error) error {
	return &coded{error: err, code: Failed, skip: why}
}

// SkipOf returns the skip that err reports, or NotSkipped.
func SkipOf(err error) Skip {
	if c, ok := errors.AsType[*coded](err); ok {
		return c.skip
	}
	return NotSkipped
}
