package kernel_test

import (
	"errors"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/testutil/fakehost"
	"github.com/srpinit/srpinit/internal/testutil/fakesys"
)

func TestOnlyALUNThatHasBeenThereIsRetired(t *testing.T) {
	onTwoPaths(t, func(t *testing.T, m *fakehost.Machine, h *attach.Host) {
		retire := func(luns ...uint64) error {
			all := listed(t, h)
			_, failures := h.RetireKnown(t.Context(), all[:1], all, luns, false)
			return errors.Join(failures...)
		}
		m.Map(2, fakesys.DefaultUnit)
		rescan(t, h)
		m.Unmap(2)
		tend(t, h, 2*time.Minute)
		wantDisks(t, h, "1:1")
		fakehost.WantFailure(t, retire(2, 9), errcode.NotFound, "no disk at LUN 9")
		check.DeepEqual(t, listed(t, h)[0].Retired, []uint64{2})

		_, failures := h.Logout(t.Context(), listed(t, h), false)
		check.NoError(t, errors.Join(failures...))
		logIn(t, m, resolve.Options{})
		fakehost.WantFailure(t, retire(2), errcode.NotFound, "no disk at LUN 2")
	})
}
