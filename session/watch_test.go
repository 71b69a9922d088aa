package session_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

func TestStallIsReportedOnce(t *testing.T) {
	run(t, setup{}, func(t *testing.T, r *rig) {
		var stalls atomic.Int64
		s := session.NewRecovering(r.further(t), session.Config{}, session.Recovery{
			Redial:      func(context.Context) (*login.Conn, error) { return nil, context.Canceled },
			NotifyStall: func() { stalls.Add(1) },
		})
		defer s.Close()
		luns, err := s.LUNs(t.Context())
		check.NoError(t, err)
		r.lun = luns[0]
		time.Sleep(time.Minute)
		r.received()
		held, read := r.startHeld(r.read)
		time.Sleep(4 * time.Second)
		check.Equal(t, stalls.Load(), 0)
		time.Sleep(20 * time.Second)
		check.Equal(t, stalls.Load(), 1)
		held.execute()
		check.NoError(t, <-read)
	})
}
