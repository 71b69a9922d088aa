package attach

import (
	"fmt"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
)

// AllowedBy reports whether a scan with those rules would log in to a.
func (a Attachment) AllowedBy(rules config.Rules) bool {
	s := a.kernel
	_, ok := rules.Admit(config.Target{IDExt: s.IDExt, IOCGUID: s.IOCGUID, ServiceID: s.ServiceID, DGID: s.DGID, PKey: s.PKey}, false)
	return ok && s.PKey != 0
}

// Key names a session in every run. It can be a file's name.
func (a Attachment) Key() string {
	if a.Frontend == Kernel {
		return fmt.Sprintf("%v-%v-%s-%s", a.IOCGUID, a.IDExt, a.Port, a.Address)
	}
	return fmt.Sprintf("%v-%v-%s", a.IOCGUID, a.IDExt, a.Initiator)
}

func requestKey(r ibsrp.Request) string {
	return Attachment{Frontend: Kernel, IOCGUID: r.Target.IOCGUID, IDExt: r.Target.IDExt, Port: r.Port.String(), Address: r.Address()}.Key()
}
