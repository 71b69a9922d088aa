//go:build lab

package iwarp

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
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
	pattern, _, _ := strings.Cut(flag.Lookup("test.run").Value.String(), "/")
	selected := slices.ContainsFunc([]string{"TestIWARP", "TestLateDriver", "TestBootWithALateDriver"},
		func(test string) bool {
			matches, _ := regexp.MatchString(pattern, test)
			return matches
		})
	if !selected {
		return
	}
	if err := enterLab(); err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
	m.Run()
}

func output(name string, args ...string) (string, error) {
	cmd := exec.CommandContext(context.Background(), name, args...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", name, err, out)
	}
	return strings.TrimSpace(string(out)), nil
}

func enterLab() error {
	if os.Geteuid() != 0 {
		return errors.New("the lab needs root, for its network namespace")
	}
	if labtest.Dir() == "" {
		if err := os.Unsetenv("SRPLAB_KERNEL"); err != nil { // the drivers are built only for the default one
			return err
		}
		drivers, err := output("sh", "-ec", "go mod download; ./setup") // the lab has no network
		if err != nil {
			return err
		}
		env := append(os.Environ(), driversVariable+"="+drivers)
		return syscall.Exec("../srplab", append([]string{"srplab", "run", "--client"}, os.Args...), env)
	}
	built := filepath.Join(labtest.Dir(), "srpinit")
	if _, err := output("go", "build", "-o", built, "../../../cmd/srpinit"); err != nil {
		return err
	}
	// The client gets the modules where an installed kernel has them.
	_, err := output("srplab", "on", "client", prologue()+`cp `+built+` /tmp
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

// step runs a part of a test. It then logs out, and shows the kernels' logs after a failure.
func step(t *testing.T, name string, body func(t *testing.T)) {
	t.Run(name, func(t *testing.T) {
		t.Cleanup(func() {
			if t.Failed() {
				on(t, "client", "dmesg | tail -n 30")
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
