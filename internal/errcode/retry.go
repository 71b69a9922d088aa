package errcode

import (
	"errors"
	"io/fs"

	"github.com/srpinit/srpinit/login"
)

// Retryable reports whether the same request may succeed later although nobody acts.
func Retryable(err error) bool {
	if r, ok := errors.AsType[*rebuilt](err); ok {
		return r.retryable
	}
	switch Of(err) {
	case Refused:
		return login.Transient(err)
	case BadInput, InUse:
		return false
	default:
		return !errors.Is(err, fs.ErrPermission) && !errors.Is(err, login.ErrClass)
	}
}
