package attach

import (
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/mad"
)

// via is the user's choice of a local port. At most one of addr, sim and device is set.
type via struct {
	addr   netip.Addr
	sim    mad.LID
	device string
	number int // all of device's ports if zero
}

func (v via) isPort() bool { return v.sim != 0 || v.device != "" }

func (v via) names(device string, number int) bool {
	return v.device == "" || v.device == device && (v.number == 0 || v.number == number)
}

// allows reports whether --via leaves a port of the kernel's to be used.
func (h *Host) allows(p ibsrp.Port) bool {
	if h.via.addr.IsValid() {
		owner := h.owner(h.via.addr)
		return owner != nil && owner.port() == p
	}
	return h.via.sim == 0 && h.via.names(p.Device, p.Number)
}

// portName also takes the slash that the rdma tool prints.
var portName = regexp.MustCompile(`^([\w.-]+)(?:[:/](\d{1,3}))?$`)

func (h *Host) parseVia(text string) (v via, err error) {
	if a := h.portNamed(text); a != nil {
		return via{device: a.Device, number: a.Number}, nil
	}
	host, _, _ := config.ParseHost(text)
	if v.addr, err = netip.ParseAddr(host); err == nil || text == "" {
		return v, nil
	}
	if digits, ok := strings.CutPrefix(strings.ToLower(text), "sim:"); ok {
		const lastUnicast = 0xbfff
		lid, err := strconv.ParseUint(digits, 10, 16)
		if err != nil || lid == 0 || lid > lastUnicast {
			return v, Fail(BadInput, fmt.Errorf("--via %.64q has no decimal LID from 1 to %d", text, lastUnicast), "In iblab, use sim:2.")
		}
		return via{sim: mad.LID(lid)}, nil
	}
	var names []string
	m := portName.FindStringSubmatch(text)
	for _, a := range h.adapters() {
		if names = append(names, a.String()); m == nil || m[1] != a.Device {
			continue
		}
		if number, _ := strconv.Atoi(m[2]); m[2] == "" || number == a.Number {
			return via{device: a.Device, number: number}, nil
		}
	}
	next := "This machine has no RDMA adapter, so give one of its addresses."
	if len(names) > 0 {
		next = "The ports are " + strings.Join(names, ", ") + "."
	}
	return v, Fail(BadInput, fmt.Errorf("--via %.64q is not an IP address or an RDMA port of this machine", text), next)
}

// portNamed returns the InfiniBand port with a GUID or a GID, or nil.
func (h *Host) portNamed(text string) *adapter {
	t, err := config.ParseTarget(text)
	if err != nil || t.Form != config.FormIOCGUID {
		return nil
	}
	for _, a := range h.adapters() {
		if !a.RoCE && a.GID.GUID() != 0 && (a.GID == t.DGID || a.GID.GUID() == t.IOCGUID) {
			return &a
		}
	}
	return nil
}
