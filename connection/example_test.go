package connection_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/mad"
)

// This connects to a service that echoes each message.
func Example() {
	server, addr := openOnLoopback()
	defer server.Close()
	server.CM().Listen(connection.PortService(7), func(offer *connection.Offer) {
		conn, err := offer.Accept(nil)
		if err != nil {
			log.Print(err)
			return
		}
		conn.Receive(func(message []byte) {
			if err := conn.Send(message, nil); err != nil {
				log.Print(err)
			}
		})
	})

	client, _ := openOnLoopback()
	defer client.Close()
	conn, _, err := client.CM().Dial(context.Background(), addr, connection.PortService(7), nil)
	if err != nil {
		log.Print(err)
		return
	}
	defer conn.Close()

	// The handler must not block or keep its message.
	replies := make(chan string, 1)
	conn.Receive(func(message []byte) { replies <- string(message) })
	if err := conn.Send([]byte("hello, "), []byte("peer")); err != nil {
		log.Print(err)
		return
	}
	select {
	case reply := <-replies:
		fmt.Println(reply)
	case <-conn.Done():
		log.Print(conn.Err())
	}
	// Output: hello, peer
}

// This refuses a connection, and gives the caller a reason.
func ExampleOffer_Reject() {
	const consumerReject connection.RejectReason = 28
	server, addr := openOnLoopback()
	defer server.Close()
	server.CM().Listen(connection.PortService(7), func(offer *connection.Offer) {
		offer.Reject(&connection.RejectError{Reason: consumerReject, Private: []byte("closed for maintenance")})
	})

	client, _ := openOnLoopback()
	defer client.Close()
	_, _, err := client.CM().Dial(context.Background(), addr, connection.PortService(7), nil)
	if refusal, ok := errors.AsType[*connection.RejectError](err); ok {
		fmt.Printf("%s\n", bytes.TrimRight(refusal.Private, "\x00"))
	}
	// Output: closed for maintenance
}

// openOnLoopback opens a RoCE endpoint on a loopback address of its own.
func openOnLoopback() (*roce.Endpoint, mad.Addr) {
	local, err := roce.Source(netip.MustParseAddr("127.0.0.1"))
	if err != nil {
		log.Fatal(err)
	}
	endpoint, err := roce.Open(local, roce.Config{})
	if err != nil {
		log.Fatal(err)
	}
	return endpoint, mad.Addr{GID: local.As16()}
}
