package client

import (
	"context"

	"github.com/srpinit/srpinit/internal/daemon/api"
)

// Forget makes a session stop awaiting an address that has been silent since a login.
func (c Client) Forget(ctx context.Context, name, address string) error {
	_, err := c.callSession(ctx, api.Request{Operation: api.OpForget, Name: name, Port: address})
	return err
}
