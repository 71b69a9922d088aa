package srpinit_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"

	"github.com/srpinit/srpinit"
)

// This logs in to a target, writes to its first disk, and reads the data back.
func Example() {
	address, stop := startTarget() // stands in for a TARGET such as "192.0.2.2:5555"
	defer stop()

	ctx := context.Background()
	client, err := srpinit.Open(ctx, []string{address}, srpinit.Config{})
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()
	disks, err := client.Disks(ctx)
	if err != nil {
		log.Panic(err)
	}
	disk := disks[0]
	fmt.Printf("LUN %d has %d bytes in blocks of %d\n", disk.LUN(), disk.Size(), disk.BlockSize())

	if _, err := disk.WriteAt([]byte("hello, disk"), 1000); err != nil {
		log.Panic(err)
	}
	if err := disk.Sync(); err != nil {
		log.Panic(err)
	}
	text, err := io.ReadAll(io.NewSectionReader(disk, 1000, 11))
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(string(text))
	// Output:
	// LUN 0 has 1048576 bytes in blocks of 512
	// hello, disk
}

// Name all the addresses of a target, and its disks fail over between them.
func ExampleOpen_failover() {
	addresses, unplugFirst, stop := startTwoPorts()
	defer stop()

	ctx := context.Background()
	client, err := srpinit.Open(ctx, addresses, srpinit.Config{LUNs: []uint64{1}})
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()
	disks, err := client.Disks(ctx)
	if err != nil {
		log.Panic(err)
	}

	unplugFirst()
	n, err := disks[0].WriteAt(make([]byte, 4096), 0)
	fmt.Println(len(disks), "disk;", n, "bytes written; error:", err)
	// Output: 1 disk; 4096 bytes written; error: <nil>
}

// A second login with the same initiator ID would evict the first, so Open refuses it and says what to do.
func ExampleError() {
	address, stop := startTarget()
	defer stop()

	ctx := context.Background()
	first, err := srpinit.Open(ctx, []string{address}, srpinit.Config{})
	if err != nil {
		log.Panic(err)
	}
	defer first.Close()

	_, err = srpinit.Open(ctx, []string{address}, srpinit.Config{})
	fmt.Println("in use:", errors.Is(err, srpinit.ErrInUse))
	if failure, ok := errors.AsType[*srpinit.Error](err); ok {
		fmt.Println("retryable:", failure.Retryable())
		fmt.Println(failure.Hint())
	}

	second, err := srpinit.Open(ctx, []string{address}, srpinit.Config{Tunables: []string{"initiator_ext=1"}})
	if err != nil {
		log.Panic(err)
	}
	defer second.Close()
	// Output:
	// in use: true
	// retryable: false
	// Stop it, or log in as another initiator with the tunable initiator_ext=HEX.
}
