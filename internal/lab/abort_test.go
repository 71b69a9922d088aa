//go:build lab

package lab

import (
	"context"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/session"
)

// While its READ requests are dropped, the target can neither finish a write nor answer anything else.
func TestTaskManagement(t *testing.T) {
	for name, requests := range map[string]uint64{"ABORT TASK": 1, "LUN RESET": 2} {
		t.Run(name, func(t *testing.T) {
			endpoint := openEndpoint(t, roce.Config{})
			redial := func(ctx context.Context) (*login.Conn, error) {
				return login.Dial(ctx, endpoint.CM(), login.Identity{GUID: endpoint.GUID()}, realTarget, login.Config{})
			}
			conn, err := redial(t.Context())
			check.NoError(t, err)
			s := session.NewRecovering(conn, session.Config{CommandTimeout: 2 * time.Second},
				session.Recovery{Redial: redial, LUNReset: true})
			defer s.Close()
			luns, err := s.LUNs(t.Context(), 1)
			check.NoError(t, err)

			const orderedCommand = opcode + "4 @th,160,8 2 @th,392,8 2 "
			filter(t, opcode+"0x0c drop")
			data := random(64 << 10)
			var write errgroup.Group
			write.Go(func() error {
				_, err := luns[0].WriteAtFUA(data, 0)
				return err
			})
			await(t, "the request", func() bool { return s.Stats().Aborts >= requests })
			fences := filter(t, orderedCommand+"counter")
			check.NoError(t, write.Wait())
			wantStored(t, 1, 0, data)
			stats := s.Stats()
			check.That(t, stats.Aborts == requests && stats.Reconnects == 0 && fences()[1] > 0,
				"got %+v, and %d fences", stats, fences()[1])
		})
	}
}
