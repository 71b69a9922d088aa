//go:build lab

package iwarp

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

const (
	// driversVariable names the directory that setup has made.
	driversVariable = "SRPLAB_DRIVERS"
	ids             = "id_ext=505400fffe000002,ioc_guid=505400fffe000002"
)

var (
	run      = labtest.Run
	wantText = labtest.WantText
)

// TestMain boots the lab if a test is selected. The tests share it, so none is parallel.
func TestMain(m *testing.M) {
	flag.Parse()
	if !labtest.Selected("TestIWARP", "TestLateDriver", "TestBootWithALateDriver") {
		return
	}
	if err := setUp(); err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
	m.Run()
}

// buildDrivers leaves their directory in the environment.
func buildDrivers() error {
	if err := os.Unsetenv("SRPLAB_KERNEL"); err != nil { // the drivers are built only for the default one
		return err
	}
	drivers, err := labtest.Output("./setup")
	if err != nil {
		return err
	}
	return os.Setenv(driversVariable, drivers)
}

// setUp enters the lab, and gives the client srpinit and the drivers.
func setUp() error {
	built, err := labtest.Enter("../srplab", "--client", buildDrivers)
	if err != nil {
		return err
	}
	// The client gets the modules where an installed kernel has them.
	_, err = labtest.Output("srplab", "on", "client", prologue()+`cp `+built+` /tmp
		modprobe -a overlay ib_umad ib_srp 8021q
		mkdir /run/lib /run/lib.work
		mount -t overlay -o lowerdir=/usr/lib,upperdir=/run/lib,workdir=/run/lib.work lib /usr/lib
		mkdir -p /lib/modules
		mount --bind $DRIVERS/lib/modules /lib/modules`)
	return err
}

// prologue starts each script in a guest.
func prologue() string {
	return fmt.Sprintf("set -eo pipefail; DRIVERS=%s; export PATH=/tmp:$PATH MODPROBE_OPTIONS=\"-d $DRIVERS\"; cd /tmp\n",
		os.Getenv(driversVariable))
}

// on runs a script in a guest, stopping at its first failure.
func on(t *testing.T, guest, script string) string {
	t.Helper()
	return exits(t, 0, guest, script)
}

// exits runs a script in a guest, and checks its exit code.
func exits(t *testing.T, want int, guest, script string) string {
	t.Helper()
	out, code := labtest.Try(t, "srplab", "on", guest, prologue()+script)
	t.Logf("%s# %s\n%s", guest, script, out)
	check.That(t, code == want, "the exit code is %d, not %d", code, want)
	return out
}

func wantNoText(t *testing.T, out string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(out, part) {
			t.Errorf("%q is in:\n%s", part, out)
		}
	}
}

// step runs a part of a test. It then logs out, and shows the kernels' logs and states after a failure.
func step(t *testing.T, name string, body func(t *testing.T)) {
	t.Run(name, func(t *testing.T) {
		t.Cleanup(func() {
			if t.Failed() {
				on(t, "client", "dmesg | tail -n 30")
				on(t, "client", `grep -s . /sys/class/srp_remote_ports/*/state /sys/block/sd*/{device/state,inflight} || true
					for pid in $(pgrep -x dd); do cat /proc/$pid/stack; done`)
				on(t, "target", "dmesg | tail -n 15")
			}
			on(t, "client", `[ ! -e /run/srpinit ] || srpinit logout --all --force >/dev/null
				for port in /sys/class/srp_remote_ports/port-*; do [ ! -e $port ] || echo 1 >$port/delete; done
				while compgen -G '/sys/class/scsi_host/host*' >/dev/null; do sleep 0.1; done`)
		})
		body(t)
	})
}

// write is a command that writes new random data to the client's first disk.
const write = "head -c 8M /dev/urandom >data; dd if=data of=/dev/sda bs=1M oflag=direct conv=nocreat,fsync status=none"

// wantWritten checks that the data of the last write is in the target's file, and can be read back.
func wantWritten(t *testing.T) {
	t.Helper()
	sum := on(t, "client", "dd if=/dev/sda bs=1M count=8 iflag=direct status=none | cmp - data; md5sum <data")
	check.Equal(t, on(t, "target", "head -c 8M /run/guest/lun0.img | md5sum"), sum)
}
