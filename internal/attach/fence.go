package attach

import (
	"errors"
	"strings"

	"github.com/rs/zerolog"

	"github.com/srpinit/srpinit/session"
)

const (
	afterUnfenced = "to clear that, unmount it, log out, and log in again once the target has ended its old commands"
	allowLUNReset = "if no other host uses the disk, log in with --set recovery.lun_reset=true"
)

// UnfencedProblem returns the Problem of a disk whose [session.LUN.WriteErr] is err.
func UnfencedProblem(err error) string { return err.Error() + "; " + afterUnfenced }

// Unfenced reports whether the disk's Problem is such a one, which fails only its writes.
func (d Disk) Unfenced() bool { return strings.HasPrefix(d.Problem, session.ErrUnfenced.Error()) }

// logFence tells the operator what a target without a barrier means for one disk.
func logFence(log *zerolog.Logger, address string, e session.FenceEvent) {
	about := log.With().Str("address", address).Uint64("lun", e.LUN).Logger()
	switch {
	case e.Err == nil:
		about.Info().Msg("the disk is fenced; its writes work again")
	case errors.Is(e.Err, session.ErrUnfenced):
		about.Error().Err(e.Err).Msg("the disk fails writes; " + afterUnfenced)
	default:
		about.Warn().Err(e.Err).
			Msg("the disk cannot be fenced, so its writes will fail once one is lost; " + allowLUNReset)
	}
}
