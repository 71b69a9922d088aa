package attach

import (
	"context"

	"github.com/srpinit/srpinit/internal/daemon/client"
)

// WithRecentProbes returns a context in which [Host.Checked] makes no trial login.
func WithRecentProbes(ctx context.Context) context.Context { return client.WithRecentProbes(ctx) }
