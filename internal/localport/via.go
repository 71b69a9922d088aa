package localport

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
	"github.com/srpinit/srpinit/mad"
)

// Via is the user's choice of a local port: an address, a simulated port, an adapter, or none.
type Via struct {
	// Addr is an IP address of this machine.
	Addr netip.Addr
	// Sim is a port of the simulated subnet.
	Sim mad.LID

	device string
	number int // all of device's ports if zero
}

// IsSet reports whether the user has made a choice.
func (v Via) IsSet() bool { return v != Via{} }

// IsPort reports whether the choice is an RDMA port, not an address.
func (v Via) IsPort() bool { return v.Sim != 0 || v.device != "" }

// names reports whether the choice of an adapter, if there is one, includes a port.
func (v Via) names(id ID) bool {
	return v.device == "" || v.device == id.Device && (v.number == 0 || v.number == id.Number)
}

// Via returns the user's choice.
func (p *Ports) Via() Via { return p.via }

// Allows reports whether --via leaves an adapter's port to be used.
func (p *Ports) Allows(id ID) bool {
	if p.via.Addr.IsValid() {
		owner := p.Owner(p.via.Addr)
		return owner != nil && owner.ID() == id
	}
	return p.via.Sim == 0 && p.via.names(id)
}

// portName matches mlx5_0, mlx5_0:1, and mlx5_0/1 as the rdma tool prints it.
var portName = lazyregexp.New(`^([\w.-]+)(?:[:/](\d{1,3}))?$`)

func (p *Ports) parseVia(text string) (Via, error) {
	if a := p.portNamed(text); a != nil {
		return Via{device: a.Device, number: a.Number}, nil
	}
	host, _, _ := config.ParseHost(text)
	addr, err := netip.ParseAddr(host)
	if err == nil || text == "" {
		return Via{Addr: addr}, nil
	}
	if digits, ok := strings.CutPrefix(strings.ToLower(text), "sim:"); ok {
		const lastUnicast = 0xbfff
		lid, err := strconv.ParseUint(digits, 10, 16)
		if err != nil || lid == 0 || lid > lastUnicast {
			err := fmt.Errorf("via: %.64q has no decimal LID from 1 to %d", text, lastUnicast)
			return Via{}, errcode.Wrap(errcode.BadInput, err, "In iblab, use sim:2.")
		}
		return Via{Sim: mad.LID(lid)}, nil
	}
	return p.parsePortName(text)
}

func (p *Ports) parsePortName(text string) (Via, error) {
	var names []string
	m := portName.FindStringSubmatch(text)
	for _, a := range p.Adapters() {
		names = append(names, a.String())
		if m == nil || m[1] != a.Device {
			continue
		}
		number, _ := strconv.Atoi(m[2]) // zero if there is none
		if m[2] == "" || number == a.Number {
			return Via{device: a.Device, number: number}, nil
		}
	}
	hint := "This machine has no RDMA adapter, so give one of its addresses."
	if len(names) > 0 {
		hint = "The ports are " + strings.Join(names, ", ") + "."
	}
	err := fmt.Errorf("via: %.64q is not an IP address or an RDMA port of this machine", text)
	return Via{}, errcode.Wrap(errcode.BadInput, err, hint)
}

// portNamed returns the InfiniBand port with a GUID or a GID, or nil.
func (p *Ports) portNamed(text string) *Adapter {
	t, err := config.ParseTarget(text)
	if err != nil || t.Form != config.FormIOCGUID {
		return nil
	}
	for _, a := range p.Adapters() {
		if !a.RoCE && a.GID.GUID() != 0 && (a.GID == t.DGID || a.GID.GUID() == t.IOCGUID) {
			return &a
		}
	}
	return nil
}
