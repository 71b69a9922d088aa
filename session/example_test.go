package session_test

import (
	"context"
	"fmt"
	"io"
	"net/netip"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/login"
	"github.com/srpinit/srpinit/mad"
	"github.com/srpinit/srpinit/session"
)

// This discovers a RoCE target, logs in, and uses its first LUN as an io.WriterAt and an io.ReaderAt.
//
// It shows the layers one by one, and takes no claim on its port IDs. So its login evicts any live session that has
// the same IDs. Most programs should call [github.com/srpinit/srpinit.Open], which refuses such a login.
func Example() {
	host, stop := startTarget() // stands in for your target's address
	defer stop()
	if err := writeAndRead(context.Background(), host, 5555); err != nil {
		fmt.Println(err)
	}
	// Output:
	// LUN 0 has 1048576 bytes
	// hello, disk
}

func writeAndRead(ctx context.Context, host netip.Addr, port uint16) error {
	local, err := roce.Source(host)
	if err != nil {
		return err
	}
	endpoint, err := roce.Open(local, roce.Config{})
	if err != nil {
		return err
	}
	defer endpoint.Close()

	addr := mad.Addr{GID: host.As16()}
	controllers, err := ioc.Query(ctx, endpoint.MAD(), addr)
	if len(controllers) == 0 || len(controllers[0].Services) == 0 {
		return fmt.Errorf("no service at %v: %w", host, err)
	}
	target := login.NewTarget(addr, controllers[0], controllers[0].Services[0])
	target.Service = connection.PortService(port) // on RoCE, Linux listens only through RDMA CM
	conn, err := login.Dial(ctx, endpoint.CM(), login.Identity{GUID: endpoint.GUID()}, target, login.Config{})
	if err != nil {
		return err
	}
	s := session.New(conn, session.Config{})
	defer s.Close()
	luns, err := s.LUNs(ctx)
	if len(luns) == 0 {
		return fmt.Errorf("no disk at %v: %w", host, err)
	}
	lun := luns[0]
	fmt.Printf("LUN %d has %d bytes\n", lun.Info().Number, lun.Info().Size)

	if _, err := io.WriteString(io.NewOffsetWriter(lun, 1000), "hello, disk"); err != nil {
		return err
	}
	if err := lun.Sync(); err != nil {
		return err
	}
	text, err := io.ReadAll(io.NewSectionReader(lun, 1000, 11))
	fmt.Println(string(text))
	return err
}
