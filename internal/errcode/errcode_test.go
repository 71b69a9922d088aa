package errcode_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/mad/umad"
)

var (
	errSilent  = fmt.Errorf("dial: %w", connection.ErrTimeout)
	errRefused = &login.RejectError{Reason: srp.RejectChannelLimit}
)

func TestRebuildKeepsWhatWasSent(t *testing.T) {
	for code := errcode.Failed; code <= errcode.Partial; code++ {
		for _, retryable := range []bool{false, true} {
			err := errcode.Rebuild(code, retryable, "message", "hint")
			check.Equal(t, err.Error(), "message")

			err = fmt.Errorf("wrapped: %w", err)
			check.Equal(t, errcode.Of(err), code)
			check.Equal(t, errcode.Hint(err), "hint")
			check.Equal(t, errcode.Retryable(err), retryable)
		}
	}
}

func TestClassesOfCauses(t *testing.T) {
	for _, tc := range []struct {
		err       error
		code      errcode.Code
		retryable bool
	}{
		{errSilent, errcode.TimedOut, true},
		{errRefused, errcode.Refused, false},
		{&login.RejectError{Reason: srp.RejectInsufficientResources}, errcode.Refused, true},
		{login.ErrClass, errcode.Failed, false},
		{fmt.Errorf("%w: %w", umad.ErrNoDevice, fs.ErrPermission), errcode.Failed, false},
		{errcode.Wrap(errcode.InUse, errSilent, ""), errcode.InUse, false},
		{errors.New("unknown"), errcode.Failed, true},
	} {
		code, retryable := errcode.Of(tc.err), errcode.Retryable(tc.err)
		check.That(t, code == tc.code && retryable == tc.retryable, "%v: got %d, %t", tc.err, code, retryable)
	}
}

func TestWrapTurnsASkipIntoAFailure(t *testing.T) {
	skip := fmt.Errorf("path: %w", errcode.Skipped(errcode.Denied, errors.New("no rule allows it")))
	check.Equal(t, errcode.SkipOf(skip), errcode.Denied)
	check.Equal(t, errcode.SkipOf(errcode.Wrap(errcode.NotFound, skip, "")), errcode.NotSkipped)
}

func TestRetryableIfAnyPathMayRecover(t *testing.T) {
	rebuilt := func(err error) error {
		return errcode.Rebuild(errcode.Of(err), errcode.Retryable(err), err.Error(), errcode.Hint(err))
	}
	inUse := errcode.Wrap(errcode.InUse, errors.New("the port is taken"), "")
	for _, tc := range []struct {
		name  string
		paths []error
		want  bool
	}{
		{"silent and refused", []error{errSilent, errRefused}, true},
		{"refused and silent", []error{errcode.Wrap(errcode.Refused, errRefused, "hint"), errSilent}, true},
		{"in use and silent", []error{inUse, errSilent}, true},
		{"in another process", []error{rebuilt(errRefused), rebuilt(errSilent)}, true},
		{"refused twice", []error{errRefused, errRefused}, false},
		{"refused and in use", []error{rebuilt(errRefused), inUse}, false},
	} {
		err := fmt.Errorf("log in: %w", errors.Join(tc.paths...))
		if got := errcode.Retryable(err); got != tc.want {
			t.Errorf("%s: got %t, want %t", tc.name, got, tc.want)
		}
	}
}

func TestDeadlineNamesNoFabric(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := errcode.WithTimeout(t.Context(), time.Second)
		defer cancel()
		<-ctx.Done()
		for _, err := range []error{context.Cause(ctx), mad.ErrTimeout, connection.ErrTimeout} {
			kind, next := errcode.Classify(err)
			check.That(t, kind == errcode.TimedOut && !strings.Contains(next, "RoCE"), "got %d, %q", kind, next)
		}
	})
}

func TestARefusalSaysMoreThanAMissingPath(t *testing.T) {
	err := fmt.Errorf("log in: %w", errors.Join(fmt.Errorf("%w in partition 8001", ibsrp.ErrNoPath), ibsrp.ErrRefused))
	check.Equal(t, errcode.Of(err), errcode.Refused)
	check.Equal(t, errcode.Hint(err), "See dmesg.")
}
