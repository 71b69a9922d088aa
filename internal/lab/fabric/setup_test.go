//go:build lab

package fabric

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// oneMount mounts LUN 1 over all paths.
const oneMount = "targets: [{name: t, address: " + targetGUID + "}]\nmounts: [{source: t/1, path: /mnt/a}]\n"

// format puts an empty ext4 on the file behind a LUN.
func format(t testing.TB, lun int, label string) {
	t.Helper()
	on(t, "target", fmt.Sprintf("mkfs.ext4 -qF -b 4096 -L %s -E lazy_itable_init=0 /run/guest/lun%d.img", label, lun))
}

// addLUN maps a new disk on both ports until the test ends.
func addLUN(t testing.TB, lun, mebibytes int, serial string) {
	t.Helper()
	names := fmt.Sprintf("n=%d; disk=/sys/kernel/config/target/core/fileio_0/disk$n; file=/run/guest/lun$n.img\n", lun)
	on(t, "target", names+fmt.Sprintf(`mkdir $disk; truncate -s %[1]dM $file
		echo fd_dev_name=$file,fd_dev_size=$((%[1]d << 20)),fd_buffered_io=1 >$disk/control
		echo 1 >$disk/enable; echo %s-0000-0000-0000-000000000000 >$disk/wwn/vpd_unit_serial
		for group in %s; do
			mkdir $group/lun/lun_$n; ln -s $disk $group/lun/lun_$n/disk
			for acl in $group/acls/*; do mkdir $acl/lun_$n; ln -s $group/lun/lun_$n $acl/lun_$n/lun; done
		done`, mebibytes, serial, portGroups))
	t.Cleanup(func() {
		on(t, "target", names+`for group in `+portGroups+`; do
				rm $group/acls/*/lun_$n/lun; rmdir $group/acls/*/lun_$n; rm $group/lun/lun_$n/disk; rmdir $group/lun/lun_$n
			done; rmdir $disk; rm $file`)
	})
}

// disable has one of the target's ports, 0002 or 0102, refuse logins until enable is called or the test ends.
func disable(t testing.TB, port string) (enable func()) {
	t.Helper()
	file := strings.Replace(portGroups, "0?02", port, 1) + "/enable"
	enable = func() { on(t, "target", "grep -q 1 "+file+" || echo 1 >"+file) }
	t.Cleanup(enable)
	on(t, "target", "echo 0 >"+file)
	return enable
}

// silenceSM stops OpenSM until resume is called or the test ends.
func silenceSM(t testing.TB) (resume func()) {
	t.Helper()
	resume = func() { on(t, "target", "kill -CONT $(pidof opensm)") }
	t.Cleanup(resume)
	on(t, "target", "kill -STOP $(pidof opensm)")
	return resume
}

// startMultipathd runs udev and multipathd until the test ends, with Debian's defaults and some settings.
func startMultipathd(t testing.TB, settings string) {
	t.Helper()
	run(t, "srplab", "multipathd", "on")
	t.Cleanup(func() {
		on(t, "client", `multipathd disablequeueing maps >/dev/null; umount -R /mnt/* 2>/dev/null || true
			until multipath -F >/dev/null; do sleep 0.2; done`)
		run(t, "srplab", "multipathd", "off")
	})
	if settings != "" {
		reconfigure(t, settings)
	}
}

func reconfigure(t testing.TB, settings string) {
	t.Helper()
	on(t, "client", "cat >/etc/multipath.conf <<'END'\n"+settings+`
END
		before=$(grep -c 'reconfigure: setting up' /run/multipathd.log); multipathd reconfigure
		until [ $(grep -c 'reconfigure: setting up' /run/multipathd.log) != $before ] &&
			multipathd show daemon | grep -q idle; do sleep 0.2; done`)
}

// udevadm is that command in a guest, whose root looks like a chroot to it.
const udevadm = "SYSTEMD_IGNORE_CHROOT=1 udevadm "

// startDaemon runs srpinit's daemon until the test ends. log returns what it has said so far.
func startDaemon(t testing.TB, args string) (log func() string) {
	t.Helper()
	on(t, "client", program+" daemon "+args+" >/tmp/daemon.log 2>&1 & echo $! >/tmp/daemon.pid")
	log = func() string { return on(t, "client", "cat /tmp/daemon.log") }
	t.Cleanup(func() {
		on(t, "client", "pid=$(cat /tmp/daemon.pid); kill $pid; while kill -0 $pid 2>/dev/null; do sleep 0.1; done")
		if t.Failed() {
			t.Log(log())
		}
	})
	return log
}

// timers returns the three of each session and the command timeouts of its disks, one line for each distinct set.
func timers(t testing.TB) string {
	t.Helper()
	return strings.TrimSpace(on(t, "client", `for port in /sys/class/srp_remote_ports/port-*; do
		host=${port##*-}; host=${host%:*}
		echo $(cat $port/{reconnect_delay,fast_io_fail_tmo,dev_loss_tmo}) \
			$(sort -u /sys/class/scsi_device/$host:*/device/timeout)
	done | sort -u`))
}

// The results of timers. 61 s is the kernel's own command timeout on this fabric.
const (
	patient  = "5 600 off 660"
	failFast = "5 5 off 61"
)

// mountedOn returns the device on a directory.
func mountedOn(t testing.TB, dir string) string {
	t.Helper()
	return strings.TrimSpace(on(t, "client", "findmnt -no SOURCE "+dir+" | xargs -r readlink -f || true"))
}

func hostCount(t testing.TB) int {
	t.Helper()
	return len(strings.Fields(on(t, "client", "ls /sys/class/scsi_host")))
}

func wantNothingLeft(t testing.TB) {
	t.Helper()
	check.Equal(t, on(t, "client", `grep ' /mnt/' /proc/self/mountinfo || true; ls /sys/class/scsi_host
		ls /sys/block | grep -E '^(sd|dm-)' || true; ls /run/srpinit/kernel | grep -v '\.lock$' || true`), "")
}

// outage keeps a fault in place for a time. It is the fault's length, not a wait for something.
func outage(length time.Duration) { time.Sleep(length) }
