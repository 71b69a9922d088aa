//go:build lab

package verbs

import (
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestRefusals(t *testing.T) {
	begin(t)
	const acl = lowGroup + "/acls/5054:00ff:fe00:0103"
	on(t, "target", "rm "+acl+"/lun_*/lun; rmdir "+acl+"/lun_* "+acl)
	t.Cleanup(func() {
		on(t, "target", "for n in 0 1; do mkdir -p "+acl+"/lun_$n; ln -s "+lowGroup+"/lun/lun_$n "+acl+"/lun_$n/lun; done")
	})
	nobody.srpinit(t, 4, "login "+socket+"--via softib1 "+lowLine, "0x00010006", "5054:00ff:fe00:0103")
	nobody.srpinit(t, 4, "bench --set login.attempts=1 --via softib0 "+
		strings.Replace(lowLine, "service_id="+targetGUID, "service_id=17", 1), "reason 8")
	wantVerbs(t, 0)
}

func TestRefusalsOnRoCE(t *testing.T) {
	begin(t)
	const id = "0000000000000000505400fffe000003"
	nobody.srpinit(t, 4, "login "+socket+at("192.0.2.22"), "0x00010006", "0x"+id)
	nobody.srpinit(t, 4, "bench --set login.attempts=1 "+ids+",dest=192.0.2.2:5556", "reason 8", "rdma_cm_port")
	wantVerbs(t, 0)
	run(t, "srplab", "allow", "0x"+id)
	nobody.login(t, socket+at("192.0.2.22"))
}

func TestTheStaticBuildNamesTheOther(t *testing.T) {
	begin(t)
	check.NoError(t, install("srpinit", static, "build", module+"/cmd/srpinit"))
	for _, command := range []string{"bench ", "login " + ublk, "login " + socket} {
		exits(t, 2, "client", "srpinit "+command+infiniBand.onePath, "srpinit-verbs")
	}

	// It needs no verbs to manage the sessions of the other build's daemon.
	root.login(t, ublk+infiniBand.onePath)
	exits(t, 0, "client", "srpinit status --check; srpinit rescan; srpinit logout --all", lun0WWID, "Logged out")
}

func TestABootNeverUsesVerbs(t *testing.T) {
	begin(t)
	root.srpinit(t, 2, "boot --login-only --cmdline 'srp.frontend=ublk srp.timeout=5 srp.target="+lowLine+"'",
		"use the kernel frontend", "A boot never uses verbs")
	wantVerbs(t, 0)
}

func TestTooLowAMemlockLimit(t *testing.T) {
	limited := func(kibibytes string) user { return "ulimit -l " + user(kibibytes) + "; " + dropRoot }
	figure := regexp.MustCompile(`ulimit -l (\d+)`)
	for name, command := range map[string]string{
		"one path":               "bench --duration 100ms " + infiniBand.onePath,
		"four paths in a daemon": "login --require-all " + socket + infiniBand.fourPaths,
	} {
		t.Run(name, func(t *testing.T) {
			begin(t)
			out := limited("8192").srpinit(t, 1, command)
			named := figure.FindStringSubmatch(out)
			check.That(t, named != nil, "no figure is in:\n%s", out)
			on(t, "client", awaitNoProcess) // a daemon keeps the limit that it has started with
			limited(named[1]).srpinit(t, 0, command)
		})
	}
}

func TestThePackageStaysWhileASessionNeedsIt(t *testing.T) {
	begin(t)
	script, err := filepath.Abs("../../../packaging/verbs/before-removal")
	check.NoError(t, err)
	run(t, "cp", script, ".") // a guest has its own /tmp, where the clone may be
	const remove = "sh $SRPLAB_DIR/before-removal remove"
	for _, dir := range []string{"/run/srpinit", "/run/second"} {
		root.login(t, "--set run_dir="+dir+" "+ublk+infiniBand.onePath)
		out, code := labtest.Try(t, "srplab", "on", "client", remove)
		root.srpinit(t, 0, "logout --all --set run_dir="+dir)
		check.Equal(t, code, 1)
		wantText(t, out, dir+" has sessions on RDMA adapters")
	}
	root.login(t, infiniBand.onePath) // the kernel's
	on(t, "client", remove)
}
