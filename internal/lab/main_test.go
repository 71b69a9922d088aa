//go:build lab

package lab

import (
	"context"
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
)

// The lab's addresses and IDs.
const (
	openTarget    = "192.0.2.2:5555"
	openTarget6   = "[2001:db8::2]:5555"
	guardedTarget = "192.0.2.22:5555"
	targetGUID    = "505400fffe000002"
	hostID        = "0000000000000000505400fffe000001"
)

// shared is a directory that both guests see, and program is srpinit in it.
var shared, program string

// TestMain boots the lab, and runs the tests on its network. They share it, so none is parallel.
func TestMain(m *testing.M) {
	role, inGuest := roles[os.Getenv("LAB_ROLE")]
	if !inGuest {
		role = enterLab
	}
	if err := role(); err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
	if !inGuest {
		m.Run()
	}
}

func enterLab() error {
	if os.Geteuid() != 0 {
		return fmt.Errorf("the lab needs root, for its network namespace")
	}
	shared = os.Getenv("SRPLAB_DIR")
	if shared == "" {
		flag.Parse()
		if err := fetch(); err != nil {
			return err
		}
		return syscall.Exec("./srplab", append([]string{"srplab", "run", "--client"}, os.Args...), os.Environ())
	}
	program = filepath.Join(shared, "srpinit")
	build := exec.CommandContext(context.Background(), "go", "build", "-o", program, "../../cmd/srpinit")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	build.Stderr = os.Stderr
	if err := build.Run(); err != nil {
		return err
	}
	return exec.CommandContext(context.Background(), "srplab", "on", "client", "cp", program, clientProgram).Run()
}

// fetch gets what the selected tests need from the network, which the lab has not.
func fetch() error {
	pattern, _, _ := strings.Cut(flag.Lookup("test.run").Value.String(), "/")
	selected := func(tests ...string) bool {
		return slices.ContainsFunc(tests, func(test string) bool {
			matches, _ := regexp.MatchString(pattern, test)
			return matches
		})
	}
	const upgrade = "TestUpgradeFromTheFirstReleaseKeepsAMountedDisk"
	script := "go mod download" // for u-root's builder
	if selected("TestBootDebian", "TestBootDebianOnABond", "TestFstabAndLVMUnderSystemd", upgrade) {
		script += "; ./srplab debian" // it takes minutes at first
	}
	if selected("TestBootAnImageOfTheInstalledPackage", upgrade) {
		script += "; go -C ../../packaging/tools mod download; old=$(mktemp -d); trap 'rm -r $old' EXIT" +
			"; git -C ../.. archive " + firstRelease + " go.mod go.sum | tar -xC $old; go -C $old mod download"
	}
	if out, err := exec.CommandContext(context.Background(), "sh", "-ec", script).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", script, err, out)
	}
	return nil
}
