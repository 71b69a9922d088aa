package daemon

import (
	"regexp"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/session"
)

func TestOnlyABinaryWWIDGivesTheLinksOfASCSIDisk(t *testing.T) {
	naming := regexp.MustCompile(`(?m)^(SRPINIT_.*LINK|ID_WWN.*|ID_SERIAL)=.*`)
	for wwid, want := range map[string]string{
		"naa.60014055b1ab00100000000000000000": "ID_SERIAL=360014055b1ab00100000000000000000 ID_WWN=0x60014055b1ab0010 " +
			"SRPINIT_LINK=srp-naa.60014055b1ab00100000000000000000 " +
			"ID_WWN_WITH_EXTENSION=0x60014055b1ab00100000000000000000 SRPINIT_SCSI_LINK=scsi-360014055b1ab00100000000000000000",
		"eui.0123456789abcdef": "ID_SERIAL=20123456789abcdef SRPINIT_LINK=srp-eui.0123456789abcdef " +
			"SRPINIT_SCSI_LINK=scsi-20123456789abcdef",
		"t10.ACME  disk/1": "ID_SERIAL=t10.ACME_disk_1 SRPINIT_LINK=srp-t10.ACME__disk_1",
		"naa.60014055B1AB": "ID_SERIAL=naa.60014055B1AB SRPINIT_LINK=srp-naa.60014055B1AB",
	} {
		got := naming.FindAllString(udevProperties(session.Info{WWID: wwid}, true, false), -1)
		check.Equal(t, strings.Join(got, " "), want)
	}
}

func TestATargetsTextStaysInItsProperty(t *testing.T) {
	const text = "a b\nRUN=\"$(x)\" ../%k\\é\xff"
	properties := udevProperties(session.Info{WWID: text, Vendor: text, Product: text}, true, false)
	plain := regexp.MustCompile(`^(ID|SRPINIT)_[A-Z_]+=([\w.=-]|\\x[0-9a-f]{2})+\n$`)
	for line := range strings.Lines(properties) {
		check.That(t, plain.MatchString(line), "got the line %q", line)
	}
	const encoded = `ID_MODEL_ENC=a\x20b\x0aRUN=\x22\x24\x28x\x29\x22\x20..\x2f\x25k\x5c\xc3\xa9\xff`
	check.That(t, strings.Contains(properties, encoded+"\n"), "got\n%s", properties)
}
