package daemon

import (
	"fmt"
	"path"
	"strings"

	"github.com/srpinit/srpinit/internal/support/lazyregexp"
	"github.com/srpinit/srpinit/session"
)

// duplicateProperty marks a device that has come when another had its WWID.
const duplicateProperty = "SRPINIT_DUPLICATE=1\n"

// binaryWWID has the WWIDs whose spelling in a SCSI disk's links is certain, and tells all of them apart.
var binaryWWID = lazyregexp.New(`^(naa|eui)\.((?:[0-9a-f]{8}){2,4})$`)

// udevProperties returns a device's properties as lines of KEY=VALUE. Those that start with ID_ are what udev gives
// a SCSI disk. Only a device that is linked gets those from which rules make links.
func udevProperties(disk session.Info, linked, duplicate bool) string {
	var lines strings.Builder
	set := func(key, value string) {
		if value != "" {
			fmt.Fprintf(&lines, "%s=%s\n", key, value)
		}
	}
	set("SRPINIT_DISK", "1")
	set("ID_BUS", "scsi")
	set("ID_TYPE", "disk")
	set("ID_VENDOR", udevWord(disk.Vendor))
	set("ID_VENDOR_ENC", udevEncoded(disk.Vendor))
	set("ID_MODEL", udevWord(disk.Product))
	set("ID_MODEL_ENC", udevEncoded(disk.Product))
	id := scsiIDOf(disk.WWID)
	set("ID_SERIAL", id.typeDigit+id.designator)
	set("ID_SERIAL_SHORT", id.designator)
	const shortWWN = len("0x") + 16
	set("ID_WWN", id.wwn[:min(len(id.wwn), shortWWN)])
	if linked {
		set("SRPINIT_LINK", path.Base(linkOf(disk.WWID)))
		set("ID_WWN_WITH_EXTENSION", id.wwn)
	}
	if linked && id.typeDigit != "" {
		set("SRPINIT_SCSI_LINK", "scsi-"+id.typeDigit+id.designator)
	}
	if duplicate {
		lines.WriteString(duplicateProperty)
	}
	return lines.String()
}

// secondLinkProperties returns the properties from which the rules make the links of a disk's second WWID.
func secondLinkProperties(wwid string) string {
	lines := "SRPINIT_SECOND_LINK=" + path.Base(linkOf(wwid)) + "\n"
	id := scsiIDOf(wwid)
	if id.typeDigit != "" {
		lines += "SRPINIT_SECOND_SCSI_LINK=scsi-" + id.typeDigit + id.designator + "\n"
	}
	if id.wwn != "" {
		lines += "SRPINIT_SECOND_WWN_LINK=wwn-" + id.wwn + "\n"
	}
	return lines
}

// scsiID is a WWID as udev spells that of a SCSI disk.
type scsiID struct {
	// typeDigit is empty unless the WWID is a binaryWWID, and wwn unless it is of the type NAA.
	typeDigit, designator, wwn string
}

func scsiIDOf(wwid string) scsiID {
	m := binaryWWID.FindStringSubmatch(wwid)
	switch {
	case m == nil:
		return scsiID{designator: udevWord(wwid)}
	case m[1] == "eui":
		return scsiID{typeDigit: "2", designator: m[2]}
	}
	return scsiID{typeDigit: "3", designator: m[2], wwn: "0x" + m[2]}
}

// udevWord makes a target's text one word that is safe in a file name.
func udevWord(text string) string {
	return unsafeInName.ReplaceAllString(strings.Join(strings.Fields(text), "_"), "_")
}

// udevEncoded is as safe, but can be decoded.
func udevEncoded(text string) string {
	return unsafeInName.ReplaceAllStringFunc(text, func(character string) (escaped string) {
		for _, b := range []byte(character) {
			escaped += fmt.Sprintf(`\x%02x`, b)
		}
		return escaped
	})
}
