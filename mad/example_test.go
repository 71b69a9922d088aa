package mad_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/srpinit/srpinit/internal/testutil/fakefabric"
	"github.com/srpinit/srpinit/mad"
)

// This runs an engine on each of two ports. One answers a vendor's management class, and the other asks it.
func Example() {
	const (
		vendorClass mad.Class     = 0x09
		get         mad.Method    = 0x01
		set         mad.Method    = 0x02
		firmware    mad.Attribute = 0xff00
	)
	// A subnet in memory stands in for real ports, which package umad opens.
	var subnet fakefabric.Subnet

	server := mad.New(subnet.Port(2), mad.Config{})
	defer server.Close()
	server.Handle(vendorClass, get, func(from mad.Addr, request mad.Message) {
		// If the answer is lost, the client asks again.
		_ = server.Send(from, request.Response(0, []byte("firmware 1.2")))
	})

	client := mad.New(subnet.Port(1), mad.Config{})
	defer client.Close()
	ctx := context.Background()
	request := mad.Message{Class: vendorClass, Version: 1, Method: get, Attribute: firmware}
	result, err := client.Do(ctx, mad.Addr{LID: 2}, request)
	if err != nil {
		log.Print(err)
		return
	}
	fmt.Printf("%s\n", bytes.TrimRight(result.Reply.Data, "\x00"))

	// The server has no handler for Set, so its engine refuses the request.
	request.Method = set
	_, err = client.Do(ctx, mad.Addr{LID: 2}, request)
	if refusal, ok := errors.AsType[*mad.StatusError](err); ok {
		fmt.Printf("refused with status %#04x\n", uint16(refusal.Status))
	}
	// Output:
	// firmware 1.2
	// refused with status 0x000c
}
