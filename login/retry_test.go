package login_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
)

func TestTransientLooksIntoAWrappedJoin(t *testing.T) {
	refused := &login.RejectError{Reason: srp.RejectChannelLimit}
	both := fmt.Errorf("log in: %w", errors.Join(connection.ErrTimeout, refused))
	check.Equal(t, login.Transient(both), true)

	onlyRefused := fmt.Errorf("log in: %w", errors.Join(refused, refused))
	check.Equal(t, login.Transient(onlyRefused), false)
}
