//go:build lab

package stock

import (
	"cmp"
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
	s.dracut("/networkd.img", withModule+" --no-kernel --omit network-manager --add systemd-networkd")
	const path = "ib_srp::::" + highGID + "::" + targetGUID + ":0:" + targetGUID + ":" + targetGUID
	for name, c := range map[string]struct {
		image, cmdline, fromDHCP string
		want, not                []string
	}{
		"no target":     {cmdline: "root=/dev/sda", want: []string{"add srp.target="}, not: []string{"srp.sh"}},
		"a misspelling": {cmdline: "root=/dev/sda srp.traget=a", want: []string{"no tunable"}, not: []string{"srp.sh"}},
		"no root":       {cmdline: "srp.target=" + targetGUID, want: []string{"but no root="}},
		"InfiniBand": {
			cmdline: "root=/dev/sda netroot=" + path, want: []string{"root=/dev/sda", "srp.sh"}, not: []string{"neednet"},
		},
		"Ethernet": {
			cmdline: "root=/dev/sda srp.target=" + openTarget, want: []string{"srp.sh", "rd.neednet=1"},
			not: []string{"Add ip="},
		},
		"a root path":              {cmdline: "root=" + path, want: []string{"root=block:/dev/root rootok=1", "srp-root.sh"}},
		"a long timeout":           {cmdline: "srp.timeout=5m netroot=" + path, want: []string{"rd.retry=600"}},
		"a stated limit":           {cmdline: "srp.timeout=5m rd.retry=9 netroot=" + path, not: []string{"rd.retry="}},
		"networkd without ip":      {image: "networkd", cmdline: "srp.target=" + openTarget, want: []string{"Add ip=dhcp"}},
		"networkd and a root path": {image: "networkd", cmdline: "netroot=dhcp", want: []string{"netroot=dhcp needs"}},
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
			out := s.run(`rm -rf /image; mkdir /image; cd /image; mkdir proc
				cpio --quiet -id </` + cmp.Or(c.image, "srp") + `.img
				cp -a /dev/null dev; echo '` + c.cmdline + `' >proc/cmdline; cat >hooks <<'END'` + "\n" + runHooks + "\nEND\n" +
				"DRACUT_SYSTEMD=1 new_root_path='" + c.fromDHCP + "' chroot . sh /hooks 2>&1")
			labtest.WantText(t, out, c.want...)
			for _, text := range c.not {
				check.That(t, !strings.Contains(out, text), "%q is in:\n%s", text, out)
			}
		})
	}
}

// withSCSIDisk runs dracut in host-only mode, for a made-up disk whose host has the driver $driver.
const withSCSIDisk = `mount -t tmpfs sys /sys; disk=/sys/devices/card/host3/target3:0:0/3:0:0:0/block/sdz
	mkdir -p $disk /sys/dev/block /sys/class/scsi_host/host3 /dev/block; ln -s $disk /sys/dev/block/4000:0
	echo $driver >/sys/class/scsi_host/host3/proc_name; mknod /dev/sdz b 4000 0; ln -s ../sdz /dev/block/4000:0
	dracut -f --hostonly --no-hostonly-default-device --add-device /dev/sdz --no-kernel --no-compress /host.img $release
	lsinitrd --mod /host.img`

func TestDracutKeepsTheModuleForAnSRPRoot(t *testing.T) {
	s := newSystem(t, t.TempDir())
	for before, want := range map[string]bool{
		"driver=ahci":   false,
		"driver=ib_srp": true,
		"driver=ahci; mkdir /run/srpinit; touch /run/srpinit/boot-root.json": true,
	} {
		modules := s.run("release=" + s.release + "; " + before + "\n" + withSCSIDisk)
		check.That(t, strings.Contains(modules, "srpinit") == want, "after %s, the modules are\n%s", before, modules)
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
