package up

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/srpinit/srpinit/internal/errcode"
)

var (
	errInterrupted = errcode.Wrap(errcode.Failed, errors.New("interrupted by `srpinit down`"), "")
	// errUnawaited ends the attempts that are under way when all that is required is up.
	errUnawaited = errors.New("not waited for")
)

// interruption returns why ctx was cancelled. It is nil if ctx is live, or has met its deadline.
func interruption(ctx context.Context) error {
	cause := context.Cause(ctx)
	switch {
	case !errors.Is(ctx.Err(), context.Canceled):
		return nil
	case errors.Is(cause, errInterrupted), errors.Is(cause, errUnawaited):
		return cause
	case cause.Error() == context.Canceled.Error():
		return errcode.Wrap(errcode.Failed, errors.New("interrupted"), "")
	}
	return errcode.Wrap(errcode.Failed, fmt.Errorf("interrupted: %w", cause), "")
}

// echoes reports whether err only says that ctx was cancelled. It goes by the text, as err may come from the daemon.
func echoes(ctx context.Context, err error) bool {
	if err == nil || interruption(ctx) == nil {
		return false
	}
	text := err.Error()
	return strings.Contains(text, context.Canceled.Error()) || strings.Contains(text, context.Cause(ctx).Error())
}

// explainInterruption replaces the errors that only say that ctx was cancelled with the reason for that.
func explainInterruption(ctx context.Context, steps []Step, err error) ([]Step, error) {
	for i, s := range steps {
		echoed := func(err error) bool { return echoes(ctx, err) }
		if slices.ContainsFunc(s.Errs, echoed) {
			reason := fmt.Errorf("%s: %w", s.title(), interruption(ctx))
			steps[i].Errs = append(slices.DeleteFunc(slices.Clone(s.Errs), echoed), reason)
		}
	}
	if echoes(ctx, err) {
		err = interruption(ctx)
	}
	return steps, err
}
