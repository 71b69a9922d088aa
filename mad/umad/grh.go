package umad

import (
	"encoding/binary"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/mad"
)

// grhNeed says whether an InfiniBand port sends only packets with a global route header, as a virtual
// function may. sysfs does not show it. The kernel refuses any other packet with EINVAL.
type grhNeed uint8

const (
	grhUnknown grhNeed = iota
	grhOptional
	grhRequired
)

// saGUID is the GUID at which every subnet's SA can be reached.
const saGUID = 0x0200000000000002

// routeLocked calls write with h, and adds a GRH if the port needs one. The first write that works settles that,
// so a later EINVAL, which has other causes too, changes nothing.
func (p *Port) routeLocked(h header, to mad.Addr, class mad.Class, write func(header) error) error {
	if p.roce || p.grh == grhOptional {
		return write(h)
	}
	if p.grh == grhUnknown {
		err := write(h)
		if err == nil {
			p.grh = grhOptional
		}
		if !errors.Is(err, unix.EINVAL) {
			return err
		}
	}
	h.GRH, h.GID = 1, to.GID
	if h.GID == (mad.GID{}) && class == ib.ClassSA {
		h.GID = p.gid
		binary.BigEndian.PutUint64(h.GID[8:], saGUID)
	}
	if h.GID == (mad.GID{}) {
		return fmt.Errorf("the port sends nothing without a GRH, and the GID of %v is not known: %w", to, unix.EINVAL)
	}
	err := write(h)
	if err == nil {
		p.grh = grhRequired
	}
	return err
}
