package client

import (
	"context"

	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/daemon/api"
)

// CanDrain fails unless a session works without a local port or a target port. It changes nothing.
func (c Client) CanDrain(ctx context.Context, name, port string) error {
	_, err := c.drain(ctx, api.Request{Name: name, Port: port})
	return err
}

// ApplyDrains moves a session off the ports in the table of drains, and probes those that are no longer there.
// If the session must move and no other path works, it fails and changes nothing.
func (c Client) ApplyDrains(ctx context.Context, name string) (backend.Attachment, error) {
	return c.drain(ctx, api.Request{Name: name})
}

// ForceDrains is like [Client.ApplyDrains], but a session with no other path leaves its port too, and its I/O waits.
func (c Client) ForceDrains(ctx context.Context, name string) (backend.Attachment, error) {
	return c.drain(ctx, api.Request{Name: name, Force: true})
}

func (c Client) drain(ctx context.Context, r api.Request) (backend.Attachment, error) {
	r.Operation = api.OpDrain
	return c.callSession(ctx, r)
}
