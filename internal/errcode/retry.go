package errcode

import (
	"errors"
	"io/fs"
	"reflect"
	"slices"

	"github.com/srpinit/srpinit/login"
)

// Retryable reports whether the same request may succeed later although nobody acts.
// The failures of several paths, joined by [errors.Join], are retryable if one of them is.
func Retryable(err error) bool {
	if paths := joinedPaths(err); paths != nil {
		return slices.ContainsFunc(paths, Retryable)
	}
	if r, ok := errors.AsType[*rebuilt](err); ok {
		return r.retryable
	}
	switch Of(err) {
	case Refused:
		return login.Transient(err)
	case BadInput, InUse:
		return false
	default:
		return !errors.Is(err, fs.ErrPermission) && !errors.Is(err, login.ErrClass) && !needsPerson(err)
	}
}

// joinType tells [errors.Join] from [fmt.Errorf] with several %w, whose parts are the causes of one failure.
var joinType = reflect.TypeOf(errors.Join(ErrDeadline))

// joinedPaths returns the parts of the join that err wraps. It returns nil if there is none,
// or if the join as a whole has been given a code that says whether to retry.
func joinedPaths(err error) []error {
	for ; err != nil; err = errors.Unwrap(err) {
		if reflect.TypeOf(err) == joinType {
			return Split(err)
		}
		c, ok := err.(*coded) //nolint:errorlint // it looks at one link of the chain
		if ok && (c.code == BadInput || c.code == InUse || c.code == Refused) {
			return nil
		}
	}
	return nil
}
