//go:build lab

package fabric

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// verdict is the diagnosis in a command's JSON.
type verdict struct {
	Level    string
	Findings []struct{ Cause, Text string }
}

func (v verdict) causes() string {
	var causes []string
	for _, f := range v.Findings {
		causes = append(causes, f.Cause)
	}
	slices.Sort(causes)
	return strings.Join(slices.Compact(causes), " ")
}

// verdictOf runs a command with --json, which must not hang, and returns its diagnosis and exit code.
func verdictOf(t *testing.T, args string) (verdict, int) {
	t.Helper()
	out, code := try(t, "srplab", "on", "client", "timeout -s KILL 60 "+program+" "+args+" --json 2>/tmp/stderr")
	var result struct{ Health verdict }
	if err := json.Unmarshal([]byte(out), &result); err != nil {
		t.Errorf("srpinit %s: exit %d, %v\n%s%s", args, code, err, out, on(t, "client", "cat /tmp/stderr"))
	}
	return result.Health, code
}

// wantStatus checks the verdict of status --check, and its causes in the order of the alphabet.
func wantStatus(t *testing.T, args, level, causes string) {
	t.Helper()
	v, code := verdictOf(t, "status --check"+args)
	if v.Level != level || v.causes() != causes || (code == 0) != (level == "ok") {
		t.Errorf("status --check%s: exit %d with %+v, want %s: %s", args, code, v, level, causes)
	}
}

// wantScreen checks the text of status.
func wantScreen(t *testing.T, args string, parts ...string) {
	t.Helper()
	out := srpinit(t, 0, "status"+args+" 2>/dev/null", parts...)
	t.Logf("status%s\n%s", args, out)
	for line := range strings.Lines(out) {
		if len(line) > 101 {
			t.Errorf("a line is too long: %s", line)
		}
	}
}

// pathsOfMount returns the map that is mounted on /mnt/a, and the disks beneath it.
func pathsOfMount(t *testing.T) (name string, disks []string) {
	t.Helper()
	dir := "/sys/block/" + strings.TrimPrefix(mountedOn(t, "/mnt/a"), "/dev/")
	fields := strings.Fields(on(t, "client", "cat "+dir+"/dm/name; ls "+dir+"/slaves"))
	check.Equal(t, len(fields), 5)
	return fields[0], fields[1:]
}

func TestVerdictOnPaths(t *testing.T) {
	begin(t)
	format(t, 1, "one")
	startMultipathd(t, queueForever)
	config := configure(t, oneMount)
	srpinit(t, 0, "up"+config)
	wantStatus(t, config, "ok", "")
	name, disks := pathsOfMount(t)
	wantScreen(t, config, "t  LUN 1  256 MiB  4 of 4 paths  ok", lun1WWID+"  /dev/mapper/"+name+"  on /mnt/a", "optimized")

	// multipathd does not check a path that it was told to fail.
	on(t, "client", "multipathd fail path "+disks[0]+"; multipathd del path "+disks[1])
	wantStatus(t, config, "degraded", "map_lacks_path map_path_failed")
	wantStatus(t, config+" /dev/mapper/"+name, "degraded", "map_lacks_path map_path_failed")
	wantStatus(t, config+" 3"+strings.TrimPrefix(lun0WWID, "naa."), "ok", "")
	wantScreen(t, config+" /mnt/a", "2 of 4 paths", "faulty", "unused")
	on(t, "client", "multipathd reinstate path "+disks[0]+"; multipathd add path "+disks[1])

	lost := sessions(t, "status")[0]
	on(t, "client", "echo 1 >/sys/class/srp_remote_ports/port-"+strings.TrimPrefix(lost.Path, "host")+":1/delete")
	await(t, "the session to go", func() bool { return hostCount(t) == 3 })
	wantStatus(t, config, "degraded", "path_lost")
	wantScreen(t, config, "3 of 4 paths  degraded", lost.Port+"  "+lost.Address+"  lost")
}

func TestVerdictOnDeadMounts(t *testing.T) {
	begin(t)
	format(t, 1, "one")
	on(t, "client", "modprobe -d "+strings.TrimSpace(run(t, "srplab", "cache"))+"/kernel xfs")
	on(t, "target", "mkfs.xfs -qf /run/guest/lun0.img")
	t.Cleanup(func() { on(t, "target", "dd if=/dev/zero of=/run/guest/lun0.img bs=1M count=1 conv=notrunc") })
	startMultipathd(t, queueForever)
	config := configure(t, "targets: [{name: t, address: "+targetGUID+"}]\n"+
		"mounts: [{source: t/1, path: /mnt/a}, {source: t/0, path: /mnt/b}]")
	srpinit(t, 0, "up"+config)
	wantStatus(t, config, "ok", "")

	on(t, "client", "xfs_io -x -c shutdown /mnt/b")
	wantStatus(t, config, "failed", "mount_dead")
	wantStatus(t, config+" /mnt/a", "ok", "")
	on(t, "client", "umount /mnt/b")
	wantStatus(t, config+" /mnt/b", "failed", "not_mounted")
	srpinit(t, 0, "up"+config)

	// While a write waits for a path, status must not. The file exists, so that only the journal needs the disk.
	on(t, "client", "touch /mnt/a/file; sync /mnt/a/file")
	name, disks := pathsOfMount(t)
	each := "for disk in " + strings.Join(disks, " ") + "; do multipathd "
	on(t, "client", each+`fail path $disk; done; rm -f /tmp/wrote
		(set +e; touch /mnt/a/file; sync /mnt/a/file; echo $? >/tmp/wrote) >/dev/null 2>&1 &`)
	wantStatus(t, config, "failed", "map_path_failed mount_no_path")

	// ext4 shows nothing of the aborted journal until the next write.
	on(t, "client", "multipathd disablequeueing map "+name+"; until [ -s /tmp/wrote ]; do sleep 0.1; done\n"+
		each+"reinstate path $disk; done")
	wantStatus(t, config, "failed", "mount_dead")
	wantScreen(t, config+" /mnt/a", "4 of 4 paths  failed")
	t.Log(on(t, "client", "grep /mnt/ /proc/self/mountinfo; dmesg | tail"))
	on(t, "client", "dmesg -C; ! touch /mnt/a/more") // after a write, it must show without the log
	wantStatus(t, config, "failed", "mount_dead")
	wantScreen(t, config+" /mnt/a", "4 of 4 paths  failed")

	on(t, "client", "umount /mnt/a")
	srpinit(t, 0, "up"+config)
	wantStatus(t, config, "ok", "")
}
