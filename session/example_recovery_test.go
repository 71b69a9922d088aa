package session_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/srpinit/srpinit/session"
)

// A recovering session logs in again when it loses its channel. I/O waits meanwhile, and then goes on.
func ExampleNewRecovering() {
	ctx := context.Background()
	dial, stop := startLogins() // stands in for a function that calls login.Dial
	defer stop()
	conn, err := dial(ctx)
	if err != nil {
		fmt.Println(err)
		return
	}
	s := session.NewRecovering(conn, session.Config{}, session.Recovery{Redial: dial, Limit: time.Minute})
	defer s.Close()
	luns, err := s.LUNs(ctx)
	if err != nil {
		fmt.Println(err)
		return
	}

	conn.Abort(errors.New("the link has failed"))

	n, err := luns[0].WriteAtFUA([]byte("still here"), 0)
	if err != nil {
		fmt.Println(err)
		return
	}
	fmt.Println(n, "bytes are durable")
	// Output:
	// 10 bytes are durable
}

// LUNs returns the disks that work, together with an error that names each one that does not.
func ExampleSession_LUNs() {
	ctx := context.Background()
	dial, stop := startLoginsWithAStandbyLUN() // stands in for a function that calls login.Dial
	defer stop()
	conn, err := dial(ctx)
	if err != nil {
		fmt.Println(err)
		return
	}
	s := session.NewRecovering(conn, session.Config{}, session.Recovery{Redial: dial})
	defer s.Close()

	luns, err := s.LUNs(ctx)
	for _, lun := range luns {
		fmt.Printf("LUN %d has %d bytes\n", lun.Info().Number, lun.Info().Size)
	}
	if failed, ok := errors.AsType[*session.LUNError](err); ok && errors.Is(failed, session.ErrStandby) {
		fmt.Printf("LUN %d is on standby on this port\n", failed.LUN)
	} else if err != nil {
		fmt.Println(err)
	}
	// Output:
	// LUN 0 has 1048576 bytes
	// LUN 1 is on standby on this port
}

// One session hands its disks over to another, which is usually in a new process.
// The second checks that each LUN is still the same disk before it sends any I/O.
func ExampleResume() {
	ctx := context.Background()
	dial, stop := startLogins() // stands in for a function that calls login.Dial
	defer stop()
	conn, err := dial(ctx)
	if err != nil {
		fmt.Println(err)
		return
	}
	old := session.NewRecovering(conn, session.Config{}, session.Recovery{Redial: dial})
	defer old.Close()
	luns, err := old.LUNs(ctx)
	if err != nil {
		fmt.Println(err)
		return
	}
	if _, err := luns[0].WriteAt([]byte("handed over"), 0); err != nil {
		fmt.Println(err)
		return
	}

	// The successor needs these two values.
	disks := []session.Info{luns[0].Info()}
	clean := old.HandOver(ctx)
	if err := old.Close(); err != nil {
		fmt.Println(err)
		return
	}

	s, luns := session.Resume(disks, session.Config{}, session.Recovery{Redial: dial, Clean: clean})
	defer s.Close()
	text := make([]byte, 11)
	if _, err := luns[0].ReadAt(text, 0); err != nil {
		fmt.Println(err)
		return
	}
	fmt.Println(string(text))
	// Output:
	// handed over
}
