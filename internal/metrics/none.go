//go:build nometrics

package metrics

import (
	"context"
	"errors"
	"net"
)

// Serve fails. The tag is for an initramfs, which starts sooner without Prometheus's packages.
func Serve(context.Context, string, func(context.Context) State) (bound net.Addr, stop func(), err error) {
	return nil, nil, errors.New("this srpinit was built without metrics")
}
