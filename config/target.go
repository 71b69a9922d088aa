package config

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// Form is one of the ways to name a target.
type Form uint8

// The forms.
const (
	// FormHost is HOST:PORT. Discovery provides the IDs.
	FormHost Form = 1 + iota
	// FormIOCGUID is a name that a scan of InfiniBand resolves. IOCGUID is the GUID of a controller, or else of
	// a target port. If it is zero, DGID is a target port's GID, or else a target port ID.
	FormIOCGUID
	// FormAddTarget is a line for the add_target file of Linux's ib_srp.
	FormAddTarget
	// FormRootPath is iPXE's ib_srp: root path.
	FormRootPath
)

// Target is a parsed TARGET. What its form does not state is zero.
type Target struct {
	Form Form

	// Host is a name or an IP address. With Port it selects RDMA CM, from Source if that is set.
	Host   string
	Port   uint16
	Source netip.Addr

	// DGID and ServiceID select IB CM, from SGID if that is set.
	SGID, DGID mad.GID
	ServiceID  connection.ServiceID
	PKey       mad.PKey

	IOCGUID mad.GUID
	IDExt   ioc.Extension
	Class   ioc.Class

	InitiatorGUID mad.GUID
	InitiatorExt  *ioc.Extension
	// LUNs is the one unit of a root path.
	LUNs []uint64
	// Options is the decimal keys of an add_target line, such as queue_size.
	Options map[string]int
}

// maxTargetLen is the most that one write to sysfs takes.
const maxTargetLen = 4096

// ParseTarget reads a TARGET in any of its forms.
func ParseTarget(s string) (t Target, err error) {
	if len(s) > maxTargetLen {
		return t, fmt.Errorf("a target has %d bytes, and the limit is %d", len(s), maxTargetLen)
	}
	s = strings.TrimSpace(s)
	switch {
	case hasPrefixFold(s, rootPathScheme):
		t.Form = FormRootPath
		err = t.parseRootPath(s[len(rootPathScheme):])
	case strings.Contains(s, "="):
		t.Form = FormAddTarget
		err = t.parseAddTarget(s)
	case isFabricName(s):
		t.Form = FormIOCGUID
		err = t.parseFabricName(s)
	default:
		t.Form = FormHost
		err = t.parseDestination(s)
	}
	if err != nil {
		return Target{}, fmt.Errorf("target %.200q: %w", s, err)
	}
	return t, nil
}

func (t *Target) parseDestination(s string) (err error) {
	t.Host, t.Port, err = ParseHost(s)
	if err != nil || t.Port != 0 {
		return err
	}
	if strings.Contains(t.Host, ":") {
		return errors.New("an IPv6 address needs brackets and the RDMA-CM port, as in [2001:db8::2]:5555; " +
			"a GID with this prefix needs all its 32 hex digits")
	}
	if scstAdapter.MatchString(t.Host) {
		return errors.New("that name is internal to SCST, and is not known on the fabric: " +
			"name the target's GUID or a port's GID")
	}
	return fmt.Errorf("the RDMA-CM port is missing, and discovery cannot reveal it: write %s:PORT", t.Host)
}

// scstAdapter is how older releases of SCST name the target of an adapter.
var scstAdapter = lazyregexp.New(`^ib_srpt_target_\d+$`)

// hostName matches a host name. Its last label is not a number, so that a mistyped address is not looked up.
var hostName = lazyregexp.New(`^([\w-]+\.)*[\w-]*[A-Za-z_][\w-]*\.?$`)

// ParseHost reads HOST or HOST:PORT, where HOST is a name or an IP address. port is zero if left out.
func ParseHost(s string) (host string, port uint16, err error) {
	host = strings.TrimSpace(s)
	if h, p, err := net.SplitHostPort(host); err == nil {
		n, err := strconv.ParseUint(p, 10, 16)
		if err != nil || n == 0 {
			return "", 0, fmt.Errorf("the port %.64q is not a number from 1 to 65535", p)
		}
		host, port = h, uint16(n)
	} else if len(host) > 2 && host[0] == '[' && host[len(host)-1] == ']' {
		host = host[1 : len(host)-1]
	}
	if addr, err := netip.ParseAddr(host); err == nil && (addr.Zone() == "" || zoneName.MatchString(addr.Zone())) {
		addr = addr.Unmap()
		if addr.IsUnspecified() || addr.IsMulticast() {
			return "", 0, fmt.Errorf("%v is not the address of one host", addr)
		}
		return addr.String(), port, nil
	}
	if len(host) > 254 || !hostName.MatchString(host) {
		return "", 0, fmt.Errorf("%.64q is neither an IP address nor a host name", host)
	}
	return host, port, nil
}

var zoneName = lazyregexp.New(`^[\w.-]{1,15}$`)
