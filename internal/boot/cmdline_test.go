package boot

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/errcode"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestAnUnclosedQuoteStopsOnlyATaskThatNeedsTheRest(t *testing.T) {
	all := []Task{Mount, Kexec, LogIn}
	for words, stopped := range map[string][]Task{
		"srp.lun=1 root=LABEL=a netroot=dhcp":                                all,
		"ip=dhcp bond=bond0:eth0 nameserver=192.0.2.1":                       {Mount, Kexec},
		"ro rw init=/bin/sh rootflags=noatime rootfstype=ext4":               {Mount},
		"mtu=9000 dns=192.0.2.1 team=t:eth0 ip6=off rd.net.timeout.dhcp=1 a": nil,
		"srp.hca=mlx4_0": nil,
	} {
		for word := range strings.FieldsSeq(words) {
			for _, task := range all {
				c, err := ParseCmdline(`srp.target=h:1 acpi_osi="Windows 2015 `+word+" quiet", task)
				if slices.Contains(stopped, task) {
					check.That(t, strings.Contains(fmt.Sprint(err), "is not closed"), "%s, task %d: got %v", word, task, err)
				} else {
					check.That(t, err == nil && len(c.Ignored) == 1 && len(c.Target.Paths) == 1, "%s, task %d: got %v, %v",
						word, task, c.Ignored, err)
				}
			}
		}
	}
	_, err := ParseCmdline(`srp.target=h:1 srp.kexec a="b ro`, Mount)
	check.NoError(t, err)
}

func TestARootOnANetworkFileSystemIsRefusedIfTheBootWouldMountIt(t *testing.T) {
	for _, root := range []string{"root=/dev/nfs", "root=/dev/cifs"} {
		for _, task := range []Task{Mount, Kexec, LogIn} {
			line, err := ParseCmdline("srp.target=h:1 "+root, task)
			check.NoError(t, err)
			_, err = NewPlan(line, config.Config{}, nil, true, true)
			if task != Mount {
				check.NoError(t, err)
				continue
			}
			check.That(t, errcode.Of(err) == errcode.BadInput && strings.Contains(err.Error(), root), "got %v", err)
		}
	}
}
