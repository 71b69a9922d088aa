//go:build !verbs

package verbs

import (
	"context"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/mad"
)

// Built says whether the program has the build tag verbs.
const Built = false

// Dial connects to a service. Without the build tag verbs, it fails with [ErrNotBuilt].
func (*Dialer) Dial(context.Context, mad.Addr, connection.ServiceID, []byte) (*connection.Conn, []byte, error) {
	return nil, nil, ErrNotBuilt
}
