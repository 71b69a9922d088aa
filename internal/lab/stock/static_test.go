//go:build lab

package stock

import (
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestImagesTakeOnlyTheStaticBinary(t *testing.T) {
	s := newSystem(t, t.TempDir())
	outside(t, "../verbs/setup")
	outside(t, "../../../packaging/build", "-V", "-o", s.path("/tmp"), "-f", "deb", "amd64")
	s.run("dpkg --force-depends --install /tmp/srpinit-verbs_*.deb")
	s.write("/etc/srpinit/boot.yaml", "")
	s.write("/etc/initramfs-tools/conf.d/few", "MODULES=list\n")
	for _, files := range []string{s.dracut("/srp.img", "--no-kernel"), s.mkinitramfs("/srp.img")} {
		labtest.WantText(t, files, "usr/bin/srpinit")
		check.That(t, !strings.Contains(files, "srpinit-verbs") && !strings.Contains(files, "10-verbs.conf"),
			"the image has\n%s", files)
	}

	s.run("cp /usr/bin/srpinit-verbs /usr/bin/srpinit")
	for _, build := range []string{"dracut --no-kernel /dynamic.img ", "mkinitramfs -o /dynamic.img "} {
		labtest.WantText(t, s.run("if "+build+s.release+" 2>&1; then exit 1; fi"), "takes only the static build")
	}
}
