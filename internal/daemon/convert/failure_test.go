package convert

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"syscall"
	"testing"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/daemon/api"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/session"
)

func decodeOne(t *testing.T, text []byte) error {
	var received []api.Failure
	check.NoError(t, json.Unmarshal(text, &received))
	return DecodeFailures(received)[0]
}

// acrossTheSocket returns an error as a client gets it.
func acrossTheSocket(t *testing.T, sent error) error {
	text, err := json.Marshal(EncodeFailures(sent))
	check.NoError(t, err)
	return decodeOne(t, text)
}

var (
	errNoACL    = &login.RejectError{Reason: srp.RejectChannelLimit, Initiator: login.PortID{1}, Target: login.PortID{2}}
	errDisabled = &login.RejectError{Reason: srp.RejectInsufficientResources}
	errNoPort   = &connection.RejectError{Reason: ib.RejectInvalidServiceID, Info: []byte{1}, Private: []byte{2}}
)

func TestAFailureKeepsItsClass(t *testing.T) {
	for name, cause := range map[string]error{
		"plain":              errors.New("broken"),
		"unknown class":      login.ErrClass,
		"no permission":      syscall.EACCES,
		"no ACL":             errNoACL,
		"disabled port":      errDisabled,
		"no listener":        errNoPort,
		"refused and silent": errors.Join(errNoACL, connection.ErrTimeout),
		"bad input":          errcode.Wrap(errcode.BadInput, errors.New("typo"), "Fix it."),
		"denied":             errcode.Skipped(errcode.Denied, errors.New("no rule")),
		"suppressed":         errcode.Skipped(errcode.Suppressed, errors.New("by hand")),
	} {
		t.Run(name, func(t *testing.T) {
			sent := fmt.Errorf("log in: %w", cause)
			got := acrossTheSocket(t, sent)
			check.Equal(t, got.Error(), sent.Error())
			check.Equal(t, errcode.Of(got), errcode.Of(sent))
			check.Equal(t, errcode.Hint(got), errcode.Hint(sent))
			check.Equal(t, errcode.SkipOf(got), errcode.SkipOf(sent))
			check.Equal(t, errcode.Retryable(got), errcode.Retryable(sent))
		})
	}
}

func TestAFailureKeepsItsType(t *testing.T) {
	causes := []error{
		login.ErrClass, fs.ErrPermission, mad.ErrTimeout, connection.ErrTimeout, session.ErrTimeout, session.ErrChanged,
		blockdev.ErrHeld, blockdev.ErrFlush, errcode.ErrDeadline, syscall.ENOSPC,
	}
	for _, cause := range causes {
		got := acrossTheSocket(t, fmt.Errorf("log in: %w", cause))
		for _, other := range causes {
			check.Equal(t, errors.Is(got, other), errors.Is(cause, other))
		}
	}
	got := acrossTheSocket(t, errors.Join(errNoACL, errNoPort))
	check.Equal(t, *check.ErrorAs[*login.RejectError](t, got), *errNoACL)
	check.DeepEqual(t, *check.ErrorAs[*connection.RejectError](t, got), *errNoPort)
}

func TestAFailureOfAnotherRelease(t *testing.T) {
	released := decodeOne(t, []byte(`[{"Text":"bad class","Next":"Say which.","Kind":1,"Passing":false}]`))
	check.Equal(t, errcode.Retryable(released), false)
	check.Equal(t, errcode.Hint(released), "Say which.")

	later := decodeOne(t, []byte(`[{"Text":"x","Kind":5,"Passing":true,"Causes":["not_invented_yet","mad_timeout"]}]`))
	check.Equal(t, errcode.Retryable(later), true)
	check.ErrorIs(t, later, mad.ErrTimeout)
}
