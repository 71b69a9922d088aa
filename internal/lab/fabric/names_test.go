//go:build lab

package fabric

import (
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// Each name is read from the tool that prints it.
func TestNamesAsToolsPrintThem(t *testing.T) {
	begin(t)
	printed := func(guest, command string) string { return strings.TrimSpace(on(t, guest, command)) }
	both, high := []string{lowGID, highGID}, []string{highGID}
	for _, c := range []struct {
		tool, name string
		want       []string
	}{
		{"COMSTAR", "eui." + strings.ToUpper(targetGUID), both},
		{"LIO", printed("target", "basename /sys/kernel/config/target/srpt/5054*0102"), high},
		{"targetcli", "ib." + printed("target", "tr -d : </sys/class/infiniband/softib1/ports/1/gids/0"), high},
		{"SCST", printed("target", "cat /sys/class/infiniband/softib1/ports/1/gids/0"), high},
		{"ibstat", printed("target", "ibstat -p softib1"), high},
		{"ibsrpdm", printed("client", "ibsrpdm | sed -n 's/.*port GID: *//p' | grep -m 1 0102"), high},
		{"saquery", printed("client", "saquery -p | sed -n 's/.*dgid\\.*//p' | grep -m 1 :102"), high},
		{"target_id", targetGUID + targetGUID, both},
	} {
		t.Logf("%s: %s", c.tool, c.name)
		var reached []string
		for _, s := range sessions(t, "login --lun 0 --via 5054:00ff:fe00:0003 --initiator-ext target-guid "+c.name) {
			check.Equal(t, s.Port, "softib0:1")
			reached = append(reached, s.Address)
		}
		slices.Sort(reached)
		check.DeepEqual(t, reached, c.want)
		check.Equal(t, len(sessions(t, "logout "+c.name)), len(c.want))
	}

	listed := srpinit(t, 0, "list -c ib."+highGID, "dgid="+highGID)
	check.That(t, !strings.Contains(listed, lowGID), "got %s", listed)
	srpinit(t, 3, "login 0x505400fffe000103", "this machine's own port softib1:1")

	file := configure(t, "via: softib0\ntargets:\n  - ib."+highGID)
	check.Equal(t, sessions(t, "up"+file)[0].Address, highGID)
	check.Equal(t, sessions(t, "rescan "+lun0WWID)[0].Address, highGID)
	srpinit(t, 0, "down"+file, "logged out")
}

func TestDeadlineAdviceFitsInfiniBand(t *testing.T) {
	begin(t)
	file := configure(t, "targets:\n  - "+targetGUID)
	on(t, "target", "kill -STOP $(pidof opensm)")
	t.Cleanup(func() { on(t, "target", "kill -CONT $(pidof opensm)") })
	for _, args := range []string{
		"up --timeout 1s" + file, "up --timeout 1ms" + file, "login --timeout 1s " + targetGUID,
	} {
		out := srpinit(t, 5, args, "--timeout allows more time")
		t.Log(out)
		check.That(t, !strings.Contains(out, "4791") && !strings.Contains(out, "RoCE"), "srpinit %s:\n%s", args, out)
	}
}

func TestNameFromTheDaemonsLogMendsTheACL(t *testing.T) {
	begin(t)
	const group = "/sys/kernel/config/target/srpt/5054:00ff:fe00:0002/tpgt_1"
	const acl = group + "/acls/5054:00ff:fe00:0003"
	restore := "[ -d " + acl + " ] || mkdir " + acl + "; cd " + group + `/lun; for lun in lun_*; do
		[ -d ` + acl + `/$lun ] || { mkdir ` + acl + `/$lun; ln -s $PWD/$lun ` + acl + `/$lun/lun; }; done`
	t.Cleanup(func() { on(t, "target", restore) })
	on(t, "target", "find "+acl+"/lun_* -type l -delete; rmdir "+acl+"/lun_* "+acl)

	headline, _, _ := strings.Cut(srpinit(t, 4, "login "+onePath), "\n")
	wantText(t, headline, "the target probably has no ACL for this initiator", "0x00010006")

	file := configure(t, "via: softib0\ntargets:\n  - "+lowLine)
	log := on(t, "client", program+" daemon"+file+` >/tmp/daemon.log 2>&1 &
		until grep -q 'ACL name' /tmp/daemon.log || ((SECONDS > 60)); do sleep 0.1; done
		kill $!; wait $!; cat /tmp/daemon.log`)
	t.Log(log)
	check.That(t, !strings.Contains(log, "\uFFFD"), "the log has U+FFFD")
	_, rest, _ := strings.Cut(log, "under a target named by its port GUID: ")
	name, _, _ := strings.Cut(rest, " ")
	on(t, "target", "mkdir '"+group+"/acls/"+name+"'; "+restore)
	check.Equal(t, group+"/acls/"+name, acl)
	check.Equal(t, len(sessions(t, "login "+onePath)), 1)
}
