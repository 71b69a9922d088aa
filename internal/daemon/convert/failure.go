package convert

import (
	"errors"
	"io/fs"
	"slices"
	"syscall"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/session"
)

// causes has the sentinel errors that cross the socket, each under a name that never changes.
// A receiver ignores a name that it does not know.
var causes = []struct {
	name string
	err  error
}{
	{"deadline", errcode.ErrDeadline},
	{"mad_timeout", mad.ErrTimeout},
	{"no_device_management", ioc.ErrUnsupported},
	{"connection_timeout", connection.ErrTimeout},
	{"disconnected", connection.ErrDisconnected},
	{"io_class", login.ErrClass},
	{"command_timeout", session.ErrTimeout},
	{"disk_changed", session.ErrChanged},
	{"standby", session.ErrStandby},
	{"unfenced", session.ErrUnfenced},
	{"held", blockdev.ErrHeld},
	{"blocked", blockdev.ErrBlocked},
	{"flush", blockdev.ErrFlush},
	{"permission", fs.ErrPermission},
	{"no_space", syscall.ENOSPC},
	{"address_in_use", syscall.EADDRINUSE},
}

// EncodeFailures converts errors to failures, and leaves out those that are nil.
func EncodeFailures(errs ...error) (failures []api.Failure) {
	for _, err := range errs {
		if err != nil {
			failures = append(failures, encodeFailure(err))
		}
	}
	return failures
}

func encodeFailure(err error) api.Failure {
	code, hint := errcode.Classify(err)
	f := api.Failure{Message: err.Error(), Hint: hint, Code: int(code), Retryable: errcode.Retryable(err)}
	if skip := errcode.SkipOf(err); skip != errcode.NotSkipped {
		f.Code = -int(skip)
	}
	for _, cause := range causes {
		if errors.Is(err, cause.err) {
			f.Causes = append(f.Causes, cause.name)
		}
	}
	f.LoginReject, _ = errors.AsType[*login.RejectError](err)
	f.CMReject, _ = errors.AsType[*connection.RejectError](err)
	return f
}

// DecodeFailures is the inverse of [EncodeFailures]. Each error has the message, code, hint and retryability of
// the original, and wraps those of its causes that can cross the socket.
func DecodeFailures(failures []api.Failure) []error { return Each(failures, decodeFailure) }

func decodeFailure(f api.Failure) error {
	remote := &remoteError{f.Message, []error{errcode.Rebuild(errcode.Failed, f.Retryable, f.Message, "")}}
	for _, cause := range causes {
		if slices.Contains(f.Causes, cause.name) {
			remote.causes = append(remote.causes, cause.err)
		}
	}
	if f.LoginReject != nil {
		remote.causes = append(remote.causes, f.LoginReject)
	}
	if f.CMReject != nil {
		remote.causes = append(remote.causes, f.CMReject)
	}
	if f.Code < 0 {
		return errcode.Skipped(errcode.Skip(-f.Code), remote)
	}
	return errcode.Wrap(errcode.Code(f.Code), remote, f.Hint)
}

// remoteError has the message of an error in another process, and wraps its causes.
type remoteError struct {
	message string
	causes  []error
}

func (e *remoteError) Error() string   { return e.message }
func (e *remoteError) Unwrap() []error { return e.causes }
