// Package ctxtime pauses a goroutine in a way that a context can end.
package ctxtime

import (
	"context"
	"time"
)

// Sleep returns after d, or when ctx ends.
func Sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
