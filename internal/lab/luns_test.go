//go:build lab

package lab

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/srpinit/srpinit/internal/testutil/check"
)

// otherACL is the first port under another name, which the target takes for another host.
const otherACL = "192.0.2.12:5555"

// shownLUN is a disk as status shows it.
type shownLUN struct {
	LUN      int
	Device   string
	Size     int64
	ReadOnly bool `json:"read_only"`
}

// shown returns the session's disks by LUN.
func (d devices) shown() map[int]shownLUN {
	d.t.Helper()
	var result struct {
		Sessions []struct {
			Path string
			LUNs []shownLUN
		}
	}
	check.NoError(d.t, json.Unmarshal([]byte(inClient(d.t, 0, "status --json 2>/dev/null")), &result))
	luns := make(map[int]shownLUN)
	for _, s := range result.Sessions {
		for _, l := range s.LUNs {
			if s.Path == d.Path {
				luns[l.LUN] = l
			}
		}
	}
	return luns
}

func sysBlock(device string) string { return "/sys/block/" + filepath.Base(device) }

// makeLUNs makes a disk of 16 MiB for each number, and maps it as that LUN.
func makeLUNs(t *testing.T, luns ...int) {
	t.Helper()
	for _, n := range luns {
		on(t, "target", lunTools+fmt.Sprintf("mk extra%d 16 5b1ab0e%[1]d; map %[1]d extra%[1]d", n))
		t.Cleanup(func() {
			on(t, "target", lunTools+fmt.Sprintf(
				"if [ -d lun/lun_%d ]; then unmap %[1]d; fi; rmdir $core/extra%[1]d; rm /run/guest/extra%[1]d.img", n))
		})
	}
}

func setProtection(lun, on int) string {
	return fmt.Sprintf("for f in acls/*/lun_%d/write_protect; do echo %d >$f; done; ", lun, on)
}

// loginOnBothDrivers returns a session on ublk and one on NBD. Each has fio verifying on a file system, on LUN 0 and
// LUN 1, until finish. That fails the test if fio has met an error.
func loginOnBothDrivers(t *testing.T) (both []devices, finish func()) {
	t.Helper()
	both = []devices{driver("ublk").login(t, openTarget), driver("nbd").login(t, otherACL+" --initiator-ext 1")}
	t.Cleanup(func() {
		on(t, "client", "touch /tmp/enough; for m in /tmp/fs[01]; do while mountpoint -q $m && ! umount $m; "+
			"do sleep 0.2; done; done; rm -rf /tmp/fs[01]")
	})
	on(t, "client", "rm -f /tmp/enough /tmp/load?.*")
	for lun, d := range both {
		on(t, "client", fmt.Sprintf(`mkdir /tmp/fs%d; mkfs.ext4 -qF %s 32M; mount %[2]s /tmp/fs%[1]d
			(set +e; fio --name=load --filename=/tmp/fs%[1]d/file --size=2m --bs=16k --rw=randwrite --direct=1 --fsync=16 \
				--verify=crc32c --verify_backlog=8 --verify_fatal=1 --verify_state_save=0 --rate_iops=20 \
				--time_based --runtime=300 >/tmp/load%[1]d.out 2>&1 & fio=$!
			until [ -e /tmp/enough ]; do sleep 1; done; kill -INT $fio && touch /tmp/load%[1]d.ran; wait $fio
			touch /tmp/load%[1]d.end) >/dev/null 2>&1 &
			until [ -s /tmp/fs%[1]d/file ]; do sleep 0.1; done`, lun, d.LUNs[lun].Device))
	}
	return both, func() {
		t.Helper()
		for lun := range both {
			out := on(t, "client", fmt.Sprintf("touch /tmp/enough; until [ -e /tmp/load%d.end ]; do sleep 0.1; done; "+
				"cat /tmp/load%[1]d.out; test -e /tmp/load%[1]d.ran; umount /tmp/fs%[1]d", lun))
			wantText(t, out, "err= 0", "WRITE:", "issued rwts: total=")
			check.That(t, !strings.Contains(out, "issued rwts: total=0,"), "fio has read nothing back:\n%s", out)
		}
	}
}

// daemonLog returns what the daemon logs from now on.
func daemonLog(t *testing.T) func() string {
	const file = "/run/srpinit/daemon.log"
	on(t, "client", "mkdir -p /run/srpinit; truncate -s 0 "+file)
	return func() string { return on(t, "client", "cat "+file) }
}

func TestTheDaemonFollowsItsLUNs(t *testing.T) {
	const grown, protected, released, unmapped, added = 2, 3, 4, 5, 6
	makeLUNs(t, grown, protected, released, unmapped)
	on(t, "target", lunTools+setProtection(released, 1))
	both, finish := loginOnBothDrivers(t)
	ublk, nbd := both[0], both[1]
	log := daemonLog(t)
	conditions := []string{"[ $(cat " + sysBlock(nbd.LUNs[grown].Device) + "/size) = 65536 ]"}
	for _, d := range both {
		check.Equal(t, on(t, "client", "blockdev --getro "+d.LUNs[released].Device), "1\n")
		conditions = append(conditions,
			"grep -q 1 "+sysBlock(d.LUNs[protected].Device)+"/ro", "grep -q 0 "+sysBlock(d.LUNs[released].Device)+"/ro")
	}
	conditions = append(conditions, "[ ! -e "+ublk.LUNs[unmapped].Device+" ]",
		"[ ! -e "+sysBlock(nbd.LUNs[unmapped].Device)+"/pid ]")

	// No command runs meanwhile, so that none can do the daemon's work.
	makeLUNs(t, added)
	began := time.Now()
	on(t, "target", lunTools+setProtection(protected, 1)+setProtection(released, 0)+
		"echo fd_dev_size=$((32 << 20)) >$core/extra2/control; unmap 5")
	on(t, "client", "until "+strings.Join(conditions, " && ")+"; do sleep 1; done")
	t.Logf("the changes took %v\n%s", time.Since(began), log())
	check.That(t, time.Since(began) < time.Minute, "the changes took %v", time.Since(began))

	for _, d := range both {
		luns := d.shown()
		check.That(t, len(luns) == 6 && luns[protected].ReadOnly && !luns[released].ReadOnly, "got %+v", luns)
		for _, lun := range []int{released, added} {
			on(t, "client", "dd if=/dev/urandom bs=4k count=1 oflag=direct of="+luns[lun].Device)
		}
	}
	check.Equal(t, nbd.shown()[grown].Size, 32<<20)
	check.Equal(t, ublk.shown()[grown].Size, 16<<20) // the lab's kernel cannot grow one
	for text, want := range map[string]int{
		"added a disk": 2, "the LUN has grown": 2, "is now write-protected": 2, "no longer write-protected": 2,
		"the disk does not work": 2, "removing a disk": 2, "keeps its size": 1,
	} {
		check.That(t, strings.Count(log(), text) == want, "want %q %d times in\n%s", text, want, log())
	}

	// A rescan does it at once, and leaves an administrator's flag alone.
	on(t, "client", "blockdev --setro "+nbd.LUNs[grown].Device)
	on(t, "target", lunTools+setProtection(protected, 0)+setProtection(released, 1))
	inClient(t, 0, "rescan "+nbd.Path)
	check.Equal(t, on(t, "client", fmt.Sprintf("blockdev --getro %s %s %s; blockdev --setrw %[1]s",
		nbd.LUNs[grown].Device, nbd.LUNs[protected].Device, nbd.LUNs[released].Device)), "1\n0\n1\n")
	finish()
	inClient(t, 0, "logout --all")
	check.Equal(t, on(t, "client", "cat "+sysBlock(nbd.LUNs[released].Device)+"/ro; ls /run/srpinit/sessions"), "0\n")
}

func TestRetireALUNOfTheDaemon(t *testing.T) {
	makeLUNs(t, 2, 3, 4)
	both, finish := loginOnBothDrivers(t)
	data := random(4096)
	writeShared(t, "image", data)
	for mounted, d := range both {
		inClient(t, 6, fmt.Sprintf("logout %s --lun %d", d.Path, mounted), "is mounted")
		// The write stays in the page cache, because the device stays open. For that reason, the logout needs force.
		on(t, "target", "dd if=/dev/zero of=/run/guest/extra2.img bs=4k count=1 conv=notrunc")
		out := on(t, "client", fmt.Sprintf(`exec 3>%s; cat %s/image >&3
			%s logout %s --lun 2 3>&- 2>&1 || echo exit $?
			%[3]s logout %[4]s --lun 2 --force 3>&-`, d.LUNs[2].Device, shared, clientProgram, d.Path))
		wantText(t, out, "is open in", "exit 6")
		on(t, "target", "head -c 4096 /run/guest/extra2.img | cmp - "+shared+"/image")
	}
	on(t, "target", lunTools+"unmap 3")
	inClient(t, 1, "status --check --json", "no longer has it")
	for _, d := range both {
		inClient(t, 0, "logout "+d.Path+" --lun 3")
	}
	on(t, "target", lunTools+"map 3 extra3")
	on(t, "client", "kill -9 "+daemonPID)
	inClient(t, 0, "rescan")
	for _, d := range both {
		check.Equal(t, len(d.shown()), 3)
	}
	inClient(t, 0, "login "+openTarget+" --lun 2")
	check.Equal(t, both[0].shown()[2].Size, 16<<20)
	finish()
	on(t, "target", lunTools+"unmap 4")
	inClient(t, 0, "logout --all")
}

// reserveInTheTarget takes exclusive access to a disk of makeLUNs, through a SCSI host of the target's own.
func reserveInTheTarget(t *testing.T, lun int) {
	t.Helper()
	const group = "/sys/kernel/config/target/loopback/naa.5001405000000001/tpgt_1"
	on(t, "target", lunTools+fmt.Sprintf(`modprobe -d %s/kernel -a tcm_loop sg
		mkdir -p %s/lun/lun_0; echo naa.5001405000000002 >%[2]s/nexus; ln -s $core/extra%d %[2]s/lun/lun_0/disk`,
		targetCache(t), group, lun))
	t.Cleanup(func() { on(t, "target", "g="+group+"; rm $g/lun/lun_0/disk; rmdir $g/lun/lun_0 $g ${g%/*}") })
	on(t, "target", "sg_persist -n -o -G -S 7 /dev/sg0; sg_persist -n -o -R -K 7 -T 3 /dev/sg0")
}

func TestTheDaemonFindsShrunkAndReservedLUNs(t *testing.T) {
	const forWriting, forAll, shrunk, takenLater = 2, 3, 4, 5
	makeLUNs(t, forWriting, forAll, shrunk, takenLater)
	// The target saves each registration in one of these, and fails it if it cannot.
	on(t, "target", "mkdir -p /run/guest/{etc,var}/target/pr")
	t.Run("another host reserves", func(t *testing.T) {
		startKernelRDMA(t)
		s := clientLogin(t, otherACL)
		for lun, kind := range map[int]int{forWriting: 1, forAll: 3} {
			on(t, "client", fmt.Sprintf("sg_persist -n -o -G -S 7 %s; sg_persist -n -o -R -K 7 -T %d %[1]s",
				s.LUNs[lun].Device, kind))
		}
		inClient(t, 0, "logout --all")
	})

	log := daemonLog(t)
	driver("ublk").login(t, openTarget)
	// Under exclusive access, Linux's target refuses even READ CAPACITY. So that LUN gets no disk.
	inClient(t, 1, fmt.Sprint("login ", openTarget, " --lun ", forAll), "RESERVATION CONFLICT")
	reserveInTheTarget(t, takenLater)
	on(t, "target", lunTools+"echo fd_dev_size=$((8 << 20)) >$core/extra4/control")
	inClient(t, 1, "status --check --json", "reserved it for writing", `reserved it"`, "it has shrunk", `"optimized"`)
	check.Equal(t, strings.Count(log(), "another host has reserved it"), 2)
	inClient(t, 0, "logout --all")

	driver("nbd").login(t, openTarget+" --lun 2 --read-only")
	inClient(t, 0, "status --check")
	inClient(t, 0, "logout --all")

	// The target names the holder by its ACL here, so only a write shows that this is the holder.
	holder := driver("nbd").login(t, otherACL+" --lun 2,3")
	inClient(t, 1, "status --check --json", "reserved it for writing")
	on(t, "client", "dd if=/dev/zero bs=4k count=1 oflag=direct of="+holder.LUNs[0].Device)
	inClient(t, 0, "status --check")
}

func TestTheDaemonLogsOnlyIOThatFails(t *testing.T) {
	onEachDriver(t, func(t *testing.T, driver driver) {
		makeLUNs(t, 2)
		device := driver.login(t, openTarget+" --lun 2").LUNs[0].Device
		log := daemonLog(t)
		filter(t, "udp dport 4791 drop")
		on(t, "client", fmt.Sprintf(`rm -f /tmp/dd
			(set +e; dd if=%s of=/dev/null bs=4k count=1 iflag=direct; echo exit $? >/tmp/dd) >/dev/null 2>&1 &
			until grep -q 1 %s/inflight; do sleep 0.1; done
			pid=%s; kill $pid; while [ -e /proc/$pid ]; do sleep 0.1; done`, device, sysBlock(device), daemonPID))
		heal(t)
		inClient(t, 0, "rescan")
		wantText(t, on(t, "client", "until [ -s /tmp/dd ]; do sleep 0.1; done; cat /tmp/dd"), "exit 0")
		check.That(t, !strings.Contains(log(), "I/O failed"), "the log has\n%s", log())

		on(t, "client", fmt.Sprintf("mkfs.ext4 -qF %s; mount %[1]s /mnt; sync -f /mnt", device))
		on(t, "target", lunTools+"unmap 2")
		on(t, "client", "if sync "+device+"; then exit 1; fi")
		advice := inClient(t, 6, "rescan", "no longer has it", "Unmount or release it")
		check.That(t, !strings.Contains(advice, "--force"), "rescan says\n%s", advice)
		wantText(t, log(), "a flush failed")
		check.That(t, !strings.Contains(log(), "offset=-"), "the log has\n%s", log())
	})
}
