//go:build lab

package stock

import (
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

// runHooks sources the module's hooks for the command line and for an emergency, and says what they have decided.
const runHooks = `. /lib/dracut-lib.sh; root=$(getarg root=)
	. $hookdir/cmdline/90-parse-srp.sh
	echo "root=$root rootok=$rootok"; ls $hookdir/initqueue/finished; cat /etc/cmdline.d/90-srp*
	. $hookdir/emergency/70-srp-explain.sh`

func TestDracutModuleReadsTheCommandLine(t *testing.T) {
	s := newSystem(t, t.TempDir())
	s.dracut("/srp.img", withModule+" --no-kernel")
	const path = "ib_srp::::" + highGID + "::" + targetGUID + ":0:" + targetGUID + ":" + targetGUID
	for name, c := range map[string]struct {
		cmdline, fromDHCP string
		want, not         []string
	}{
		"no target":     {cmdline: "root=/dev/sda", want: []string{"add srp.target="}, not: []string{"srp.sh"}},
		"a misspelling": {cmdline: "root=/dev/sda srp.traget=a", want: []string{"no tunable"}, not: []string{"srp.sh"}},
		"no root":       {cmdline: "srp.target=" + targetGUID, want: []string{"but no root="}},
		"InfiniBand": {
			cmdline: "root=/dev/sda netroot=" + path, want: []string{"root=/dev/sda", "srp.sh"}, not: []string{"neednet"},
		},
		"Ethernet":    {cmdline: "root=/dev/sda srp.target=" + openTarget, want: []string{"srp.sh", "rd.neednet=1"}},
		"a root path": {cmdline: "root=" + path, want: []string{"root=block:/dev/root rootok=1", "srp-root.sh"}},
		"DHCP": {
			cmdline: "root=/dev/sda netroot=dhcp", fromDHCP: path, want: []string{"rootok=1", "srp.sh", "netroot=" + path},
		},
		"DHCP with another word": {
			cmdline: "root=/dev/sda netroot=dhcp", fromDHCP: path + " rd.shell",
			want: []string{"malformed"}, not: []string{"rootok=1", "rd.shell"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := s
			s.t = t
			out := s.run(`rm -rf /image; mkdir /image; cd /image; cpio --quiet -id </srp.img; mkdir -p proc
				cp -a /dev/null dev; echo '` + c.cmdline + `' >proc/cmdline; cat >hooks <<'END'` + "\n" + runHooks + "\nEND\n" +
				"DRACUT_SYSTEMD=1 new_root_path='" + c.fromDHCP + "' chroot . sh /hooks 2>&1")
			labtest.WantText(t, out, c.want...)
			for _, text := range c.not {
				check.That(t, !strings.Contains(out, text), "%q is in:\n%s", text, out)
			}
		})
	}
}

func TestDracutTakesTheModuleOnlyWhenAsked(t *testing.T) {
	s := newSystem(t, t.TempDir())
	s.write("/etc/srpinit/config.yaml", "targets: [data.example]")
	check.That(t, !strings.Contains(s.dracut("/other.img", ""), "srpinit"), "the image of another machine has srpinit")

	files := s.dracut("/srp.img", withModule)
	labtest.WantText(t, files, "usr/bin/srpinit", "mlx4_ib.ko", "mlx5_ib.ko", "bnxt_re.ko", "ib_umad.ko",
		"61-srpinit.rules", "usr/bin/stat")
	check.That(t, !strings.Contains(files, "config.yaml"), "the boot would wait for the system's other targets")

	// InfiniBand needs none of dracut's network.
	s.run("rm -r /usr/lib/dracut/modules.d/*network* /etc/dracut.conf.d/*ifcfg*")
	s.write("/etc/srpinit/rules", "a\n")
	s.write("/etc/srpinit/boot.yaml", "rules: rules\n")
	labtest.WantText(t, s.dracut("/ib.img", ""), "usr/bin/srpinit", "etc/srpinit/config.yaml", "etc/srpinit/rules")

	s.write("/etc/srpinit/boot.yaml", "tragets: [a]\n")
	labtest.WantText(t, s.run("if dracut /broken.img "+s.release+" 2>&1; then exit 1; fi"), "boot.yaml:1")
}
