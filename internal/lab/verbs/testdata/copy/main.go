// Command copy writes its input to LUN 1 of the TARGETs that it is given. It then prints what it reads back.
package main

import (
	"context"
	"errors"
	"io"
	"log"
	"os"

	"github.com/srpinit/srpinit"
)

// offset is inside a block.
const offset = 12345

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) (err error) {
	data, err := io.ReadAll(os.Stdin)
	if err != nil {
		return err
	}
	client, err := srpinit.Open(ctx, os.Args[1:], srpinit.Config{LUNs: []uint64{1}})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, client.Close()) }()
	disks, err := client.Disks(ctx)
	if err != nil {
		return err
	}
	if _, err := disks[0].WriteAt(data, offset); err != nil {
		return err
	}
	if err := disks[0].Sync(); err != nil {
		return err
	}
	_, err = io.Copy(os.Stdout, io.NewSectionReader(disks[0], offset, int64(len(data))))
	return err
}
