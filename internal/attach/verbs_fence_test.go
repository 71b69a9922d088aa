package attach_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/wire/srp"
)

func TestASecondPathEndsImmediateDataOnTheFirst(t *testing.T) {
	var carried atomic.Int32
	cfg := target.Config{Intercept: func(_ *target.Channel, iu []byte) bool {
		var cmd srp.Cmd
		if cmd.Parse(iu) == nil && cmd.Format == srp.FormatImmediate {
			carried.Add(1)
		}
		return false
	}}
	fakehost.RunVerbs(t, cfg, func(t *testing.T, machine *fakehost.Verbs) {
		v, set := verbsHost{machine, t}, []string{"via=mlx5_0:1", "path_policy=failover"}
		s := v.open(set, v.Stated(v.Low))
		write := func() {
			_, err := s.Disks[0].WriteAt(make([]byte, 512), 0)
			check.NoError(t, err)
		}
		write()
		check.Equal(t, carried.Load(), 1)

		second, failures := v.host("via=mlx5_0:2").User.Plan(t.Context(), v.parse(v.Stated(v.High)), resolve.Options{})
		check.Equal(t, len(failures), 0)
		s.AddPaths(second[0])
		time.Sleep(5 * time.Second) // in a bubble
		check.Equal(t, s.Attachment().PathStates[1].State, backend.Spare)
		write()
		check.Equal(t, carried.Load(), 1)
	})
}
