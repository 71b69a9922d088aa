package up

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/fsck"
	"github.com/srpinit/srpinit/internal/linux/tool"
	"github.com/srpinit/srpinit/internal/volume"
	"github.com/srpinit/srpinit/internal/wire"
)

// damagedPause is our choice: how long a daemon leaves a damaged file system to the person who repairs it.
const damagedPause = time.Hour

// errBeingChecked says that a mount must wait for a program that has its device, such as the fsck of an earlier up.
var errBeingChecked = errors.New("it cannot be checked yet")

// check runs fsck on v, if m asks for that and v is not mounted elsewhere.
func (s *survey) check(ctx context.Context, m *mount, v volume.Volume) error {
	if !m.entry.Fsck || len(v.Uses()) > 0 {
		return nil
	}
	fsType, err := v.TypeFor(m.entry)
	if err != nil && s.dry { // the mount is not foreseen either
		return nil
	} else if err != nil {
		return explainMount(err)
	}
	if _, err := tool.Find(s.Root, fsck.Program(fsType)); err != nil {
		return s.explainLayer(err)
	} else if s.dry {
		return nil
	}
	var claims blockdev.Claims
	err = claims.Add(v.Device)
	claims.Release()
	switch held := errors.Is(err, blockdev.ErrHeld); {
	case held && len(blockdev.Openers([]blockdev.Device{v.Device})) > 0:
		return errcode.Wrap(errcode.InUse, fmt.Errorf("%w: %w", errBeingChecked, err), "Let that process finish.")
	case held: // it is mounted in another namespace
		return nil
	case err != nil:
		return explainMount(err)
	}
	check, err := fsck.Start(v.Device, fsType, !v.Disk.ReadOnly && !asksReadOnly(m.entry.Options))
	if err != nil {
		return s.explainLayer(err)
	}
	defer check.Close()
	s.checked = true
	repairs, err := s.awaitCheck(ctx, m, check)
	if repairs != "" {
		s.log().Warn().Str("mount", m.Name).Msg(wire.Line("fsck has repaired the file system: " + repairs))
	}
	return explainCheck(err, fsType, v)
}

// awaitCheck outlasts the deadline, as a repair that is cut short only has to be made again.
// After a signal, or for a down, it leaves the check running.
func (s *survey) awaitCheck(ctx context.Context, m *mount, check *fsck.Check) (repairs string, err error) {
	began, due := time.Now(), firstProgress
	for {
		slice, cancel := context.WithTimeout(context.WithoutCancel(ctx), pollTime)
		repairs, err = check.Wait(slice)
		cancel()
		if !errors.Is(err, tool.ErrRunning) || s.interrupted(ctx) || s.downWaits() {
			return repairs, err
		}
		if spent := time.Since(began); spent > due {
			due += progressTime
			s.log().Info().Str("mount", m.Name).Msg(fmt.Sprintf("after %v, %v", spent.Round(time.Second), err))
		}
	}
}

func (s *survey) interrupted(ctx context.Context) bool {
	select {
	case <-s.Interrupt:
		return true
	default:
		return interruption(ctx) != nil
	}
}

func explainCheck(err error, fsType string, v volume.Volume) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, tool.ErrRunning):
		return errcode.Wrap(errcode.Failed, fmt.Errorf("interrupted, and %w", err),
			"Let it finish, and run `srpinit up` again.")
	}
	return errcode.Wrap(errcode.Failed, err,
		fmt.Sprintf("Run `%s %s` by hand, and then `srpinit up` again.", fsck.Program(fsType), v.Name()))
}

// pauseAfter returns how long a daemon waits before it repeats a mount that has failed.
func pauseAfter(errs []error) time.Duration {
	if slices.ContainsFunc(errs, func(err error) bool { return errors.Is(err, fsck.ErrDamaged) }) {
		return damagedPause
	}
	return permanentPause
}

// afterCheck returns a new time limit if a check has outlasted ctx, so that the mounts whose disks are there are made.
func (s *survey) afterCheck(ctx context.Context) (context.Context, context.CancelFunc) {
	if !s.checked || ctx.Err() == nil || s.interrupted(ctx) {
		return ctx, func() {}
	}
	return errcode.WithTimeout(context.WithoutCancel(ctx), s.Config.Timeout)
}
