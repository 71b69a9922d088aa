package config

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/srpinit/srpinit/internal/support/hexid"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
	"github.com/srpinit/srpinit/mad"
)

var (
	// hexName is what can only be meant as a GUID or a GID, if perhaps a mistyped one.
	hexName = lazyregexp.New(`(?i)^((eui|naa|ib)\.[\w:]*|0x\w+|[0-9a-f]{12,}|[0-9a-f]{4}(:[0-9a-f]{4}){3})$`)
	// withPort is a host and a port, whatever the host looks like.
	withPort = lazyregexp.New(`^[^:]+:\d{1,5}$`)
	// subnets holds the usual subnet prefixes. Elsewhere, text such as 2001:db8::2 is an IPv6 address.
	subnets = netip.MustParsePrefix("fe80::/9")
)

// isFabricName reports whether s is meant as the name of something on InfiniBand.
func isFabricName(s string) bool {
	digits := hexid.Digits(s)
	addr, err := netip.ParseAddr(s)
	switch {
	case len(digits) == 16 || len(digits) == 32 || hasPrefixFold(s, hexid.ServicePrefix):
		return true
	case err == nil:
		return subnets.Contains(addr)
	}
	return hexName.MatchString(s) && !withPort.MatchString(s)
}

// parseFabricName reads the name of a controller or of a target port. Only a scan can tell which it is.
func (t *Target) parseFabricName(s string) error {
	digits := hexid.Digits(s)
	switch {
	case hasPrefixFold(s, hexid.ServicePrefix):
		return errors.New("a service name holds only an id_ext: name the controller's GUID or a port's GID")
	case hasPrefixFold(s, "naa.6") && len(digits) == 32:
		return errors.New("that is a disk's WWID, which shows only after a login: name the disk's target")
	case len(digits) == 16 || hasPrefixFold(s, "0x") && digits != "" && len(digits) < 16:
		return into(&t.IOCGUID, hexid.Parse[mad.GUID])(s)
	}
	gid, err := hexid.GID(s)
	if err != nil && digits != "" {
		return fmt.Errorf("it has %d hex digits, but a GUID has 16 and a GID 32", len(digits))
	} else if err != nil {
		return errors.New("it is neither a GUID of 16 hex digits nor a GID of 32")
	}
	if addr := netip.AddrFrom16(gid); addr.Is4In6() {
		return fmt.Errorf("that GID is a RoCE address, and the RDMA-CM port is missing: write %v:PORT", addr.Unmap())
	}
	if gid.GUID() == 0 {
		return errors.New("its last 16 hex digits are zero, so it names no port")
	}
	t.DGID = gid
	return nil
}

func hasPrefixFold(s, prefix string) bool {
	return len(s) >= len(prefix) && strings.EqualFold(s[:len(prefix)], prefix)
}
