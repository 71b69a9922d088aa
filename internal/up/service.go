package up

import (
	"net/netip"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/backend/kernel"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/ioc"
)

// service is all that a rule can match of a path.
type service struct {
	IOCGUID ib.GUID       `json:"ioc_guid,string"`
	IDExt   ioc.Extension `json:"id_ext,string"`
	ID      ib.ServiceID  `json:"service_id,string"`
	DGID    netip.Addr    `json:"dgid"`
	PKey    ib.PKey       `json:"pkey"`
}

func (s service) target() config.Target {
	return config.Target{IOCGUID: s.IOCGUID, IDExt: s.IDExt, ServiceID: s.ID, DGID: s.DGID.As16(), PKey: s.PKey}
}

// servicesOf returns one for each of a's paths.
func servicesOf(a backend.Attachment) (services []service) {
	for _, p := range a.Paths {
		services = append(services, service{p.IOCGUID, p.IDExt, p.ServiceID, p.Peer, p.PKey})
	}
	if len(services) == 0 {
		s := kernel.SessionOf(a)
		services = []service{{a.IOCGUID, a.IDExt, s.ServiceID, netip.AddrFrom16(s.DGID), s.PKey}}
		if peer := peerOf(a); peer.IsValid() {
			services[0].DGID = peer
		}
	}
	for i := range services {
		if services[i].PKey == 0 {
			services[i].PKey = ib.DefaultPKey
		}
	}
	return services
}

func serviceOf(a backend.Attachment) service { return servicesOf(a)[0] }

// peerOf returns the IP address of a kernel session over RDMA CM, if that is known.
func peerOf(a backend.Attachment) netip.Addr {
	dest, err := netip.ParseAddrPort(a.Address)
	if err == nil {
		return dest.Addr()
	}
	addr, _ := netip.ParseAddr(a.Address) // a GID has no colons, and so gives none
	return addr
}
