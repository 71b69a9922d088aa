//go:build lab

package lab

import (
	"fmt"
	"os"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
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
		role = setUp
	}
	if err := role(); err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
	if !inGuest {
		m.Run()
	}
}

// setUp enters the lab, and gives the client srpinit.
func setUp() (err error) {
	shared = labtest.Dir()
	program, err = labtest.Enter("./srplab", "--client", fetch)
	if err == nil {
		_, err = labtest.Output("srplab", "on", "client", "cp", program, clientProgram)
	}
	return err
}

// fetch gets what the selected tests need from the network, which the lab has not.
func fetch() (err error) {
	const upgrade = "TestUpgradeFromTheFirstReleaseKeepsAMountedDisk"
	const verbs = "TestTheVerbsPackageKeepsAMountedDisk"
	if labtest.Selected("TestBootDebian", "TestBootDebianOnABond", "TestFstabAndLVMUnderSystemd", upgrade, verbs) {
		_, err = labtest.Output("./srplab", "debian") // it takes minutes at first
	}
	const takeover = "TestTakeoverFromTheFirstRelease"
	if err == nil && labtest.Selected("TestBootAnImageOfTheInstalledPackage", upgrade, takeover, verbs) {
		_, err = labtest.Output("sh", "-ec", `go -C ../../packaging/tools mod download
			old=$(mktemp -d); trap 'rm -r $old' EXIT
			git -C ../.. archive `+firstRelease+` go.mod go.sum | tar -xC $old; go -C $old mod download`)
	}
	if err == nil && labtest.Selected(verbs) {
		_, err = labtest.Output("sh", "-ec", "verbs/setup; deb/setup")
	}
	return err
}
