package client

import (
	"context"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
)

// Forget makes a session stop awaiting an address that has been silent since a login.
func (c Client) Forget(ctx context.Context, name, address string) error {
	_, err := c.callSession(ctx, api.Request{Operation: api.OpForget, Name: name, Port: address})
	return err
}

// Recall makes a session ask an address that it awaits at once. That becomes a path if it has the session's disks.
func (c Client) Recall(ctx context.Context, name, address string) (backend.Attachment, error) {
	return c.callSession(ctx, api.Request{Operation: api.OpRecall, Name: name, Port: address})
}
