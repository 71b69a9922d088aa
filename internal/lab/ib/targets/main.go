// Command targets plays the SRP targets of iblab, as far as device management goes. It shares no code with srpinit.
package main

import (
	"encoding/binary"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sync/errgroup"
)

var (
	first  = flag.Int("first", 3, "the first target's LID")
	count  = flag.Int("n", 1, "how many targets there are")
	silent = flag.Int("silent", 0, "how many of the last never answer")
	varied = flag.Bool("varied", false, "vary the slots, classes, services and their spelling")

	be = binary.BigEndian
)

func main() {
	flag.Parse()
	var servers errgroup.Group
	for lid := *first; lid < *first+*count; lid++ {
		conn, err := join(lid)
		if err != nil {
			log.Fatal(err)
		}
		servers.Go(func() error { return serve(conn, lid, lid >= *first+*count-*silent) })
	}
	fmt.Println("ready")
	log.Fatal(servers.Wait())
}

func address(lid int) *net.UnixAddr {
	return &net.UnixAddr{Name: fmt.Sprintf("@%s:gsi%d", os.Getenv("IBSIM_SOCKNAME"), lid), Net: "unixgram"}
}

// join binds a LID, and gives its port the capability of device management.
func join(lid int) (*net.UnixConn, error) {
	if err := os.WriteFile(filepath.Join(os.Getenv("SIM_DIR"), "dm", strconv.Itoa(lid)), nil, 0o600); err != nil {
		return nil, err
	}
	conn, err := net.ListenUnixgram("unixgram", address(lid))
	if err != nil {
		return nil, err
	}
	const hcaCapabilities, isDM = 0x0050c048, 1 << 19
	trap := make([]byte, 256)
	copy(trap, []byte{1, 1, 1, 5})
	trap[17] = 2
	notice := trap[64:]
	notice[0] = 0x84
	notice[3] = 1
	notice[5] = 144
	be.PutUint16(notice[6:], uint16(lid))
	be.PutUint16(notice[12:], uint16(lid))
	be.PutUint32(notice[16:], hcaCapabilities|isDM)
	_, _ = conn.WriteToUnix(trap, address(1)) // an SM that starts later finds out by itself
	return conn, nil
}

func serve(conn *net.UnixConn, lid int, mute bool) error {
	const classDM, get, getResp = 6, 0x01, 0x81
	for m := make([]byte, 256); ; {
		_, from, err := conn.ReadFromUnix(m)
		if err != nil {
			return err
		}
		if !mute && m[1] == classDM && m[3] == get {
			m[3] = getResp
			answer(m, lid)
			_, _ = conn.WriteToUnix(m, from) // the asker may have left
		}
	}
}

// answer turns a request into its response.
func answer(m []byte, lid int) {
	d, modifier := m[64:], be.Uint32(m[20:])
	clear(d)
	slots, class, services := byte(0x10), uint16(0x0100), 1
	if *varied {
		slots = []byte{0x10, 0x01, 0x11}[lid%3]
		class = []uint16{0x0100, 0xff00}[lid%2]
		services = 1 + lid%7
	}
	guid := func(slot uint32) uint64 { return 0x0002c90300000000 + uint64(slot-1)<<24 + uint64(lid) }
	switch be.Uint16(m[16:]) {
	case 0x10: // IOUnitInfo
		d[1] = 1
		d[2] = 2
		d[4] = slots
	case 0x11: // IOControllerProfile
		be.PutUint64(d, guid(modifier))
		be.PutUint16(d[28:], class)
		d[54] = byte(services)
		copy(d[64:], "simulated SRP target")
	case 0x12: // ServiceEntries
		for i := modifier & 0xff; i <= modifier>>8&0xff && len(d) > 0; i, d = i+1, d[48:] {
			id := guid(modifier>>16) + uint64(i)<<56
			copy(d, fmt.Sprintf([]string{"SRP.T10:%016x", "SRP.T10:%016X", "VNIC %x"}[i%3], id))
			be.PutUint64(d[40:], id+uint64(i))
		}
	default:
		be.PutUint16(m[4:], 0x000c)
	}
}
