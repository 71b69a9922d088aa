package attach

import (
	"errors"
	"fmt"
	"strings"

	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

// ErrUnknownName is in the failure of [Host.Find] for a word that names no session, and is not meant as a TARGET.
var ErrUnknownName = errors.New("no target of the config file, session or device has the name")

var (
	word     = lazyregexp.New(`^[\pL\pN_][\pL\pM\pN_.-]*$`)
	diskName = lazyregexp.New(`^(.+)/(\d{1,20})$`)
	// mistypedID has so much of a GUID, an IP address or an SCST name that the parser's message fits it.
	mistypedID = lazyregexp.New(`(?i)^((eui|naa|ib|srp\.t10)\..*|0x\w+|[0-9a-f]{12,}|[\d.]+|ib_srpt_target_\d+)$`)
)

const nameSomething = "Name a TARGET as for login, a device such as /dev/sdb, " +
	"or a path from `srpinit status` such as host3."

// explainName returns the failure for text that is no TARGET, for the reason in cause.
func (h *Host) explainName(text string, cause error) error {
	unknown := fmt.Errorf("%w %.200q", ErrUnknownName, text)
	disk := diskName.FindStringSubmatch(text)
	if disk == nil {
		if !word.MatchString(text) || mistypedID.MatchString(text) {
			return errcode.Wrap(errcode.BadInput, cause, nameSomething)
		}
		return errcode.Wrap(errcode.BadInput, unknown, nameSomething+" A host needs its port, as in HOST:PORT.")
	}
	target, lun := "WHAT", disk[2]
	e, configured := h.Config.Entry(disk[1])
	if configured {
		target = e.Name
	} else if strings.ContainsAny(disk[1], "=:") {
		return errcode.Wrap(errcode.BadInput, cause, nameSomething)
	}
	return errcode.Wrap(errcode.BadInput, diskNameError(text),
		fmt.Sprintf("Name its target or its device. `srpinit logout %s --lun %s` retires only that LUN.", target, lun))
}

// diskNameError is a name of the form NAME/LUN, where sessions are asked for.
type diskNameError string

func (e diskNameError) Error() string {
	return fmt.Sprintf("%.200q has the form NAME/LUN, but this command takes whole sessions", string(e))
}

func (diskNameError) Unwrap() error { return ErrUnknownName }
