//go:build lab

package lab

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestSmokeCopy(t *testing.T) {
	a := attach(t, openTarget)
	got := fmt.Sprint(a.Sessions)
	want := "[{" + hostID +
		" [{1073741824 512 naa.60014055b1ab00000000000000000000} {268435456 4096 naa.60014055b1ab00100000000000000000}]}]"
	if got != want {
		t.Errorf("sessions = %s, want %s", got, want)
	}
	if info, err := os.Stat(filepath.Join(shared, "disk.sock")); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the socket is %v (%v), want mode 0600", info, err)
	}
	wantText(t, run(t, "nbdinfo", "--list", "nbd+unix://?socket=disk.sock"),
		`export="0"`, `export="1"`, "export-size: 1073741824", "export-size: 268435456", "can_flush: true", "can_fua: true",
		"can_trim: true")
	for lun := range 2 {
		copyIn(t, lun, 16<<20+1234) // it ends within a block
		verifyWithFio(t, lun, 8, "--fsync=16")
	}
	a.stop(t)
	wantText(t, on(t, "target",
		"for i in $(seq 100); do rdma resource show qp | grep -q ' RC ' || { echo gone; break; }; sleep 0.1; done"), "gone")
}

func TestSmokeLoss(t *testing.T) {
	lose(t, "target")
	attach(t, openTarget)
	copyIn(t, 0, 8<<20)
	verifyWithFio(t, 1, 8)
}

func TestWholeLUNBothWays(t *testing.T) {
	attach(t, openTarget, "--lun", "1")
	copyIn(t, 1, 256<<20)
	run(t, "nbdcopy", uri(1), "copy")
	run(t, "cmp", "image", "copy")
	run(t, "rm", "image", "copy")
}

func TestPaths(t *testing.T) {
	for _, tc := range []struct {
		name, target, mtu string
		lossy             bool
		set               []string
	}{
		{"IPv4 at MTU 9000", openTarget, "9000", false, nil},
		{"IPv4 at MTU 1500", openTarget, "1500", false, nil},
		{"IPv6 at MTU 9000", openTarget6, "9000", false, nil},
		{"IPv6 at MTU 1500", openTarget6, "1500", false, nil},
		{"IPv4 at MTU 1500 with loss", openTarget, "1500", true, nil},
		{"IPv6 at MTU 9000 with loss", openTarget6, "9000", true, nil},
		{
			"no immediate data with loss", openTarget, "9000", true,
			[]string{"--set", "immediate_data=no", "--set", "max_transfer=8k"},
		},
		{
			"add_target line", "id_ext=" + targetGUID + ",ioc_guid=" + targetGUID + ",dest=192.0.2.12:5555,queue_size=4", "9000",
			false, nil,
		},
	} {
		t.Run(tc.name, func(t *testing.T) {
			run(t, "ip", "link", "set", "lab0", "mtu", tc.mtu)
			t.Cleanup(func() { run(t, "ip", "link", "set", "lab0", "mtu", "9000") })
			if tc.lossy {
				lose(t, "target")
			} else {
				// The target's Middle packets carry exactly one path MTU, and 24 bytes of UDP, BTH and ICRC.
				payload := map[string]int{"1500": 1024, "9000": 4096}[tc.mtu]
				middles := filter(t, fmt.Sprintf("%s 0x07 udp length %d counter", opcode, payload+24),
					fmt.Sprintf("%s 0x07 udp length != %d counter", opcode, payload+24))
				t.Cleanup(func() {
					if n := middles(); n[0] == 0 || n[1] != 0 {
						t.Errorf("%d packets had %d bytes and %d did not", n[0], payload, n[1])
					}
				})
			}
			attach(t, slices.Concat(tc.set, []string{tc.target})...)
			copyIn(t, 1, 4<<20)
			verifyWithFio(t, 0, 4)
		})
	}
}

func TestSmallWritesAreImmediate(t *testing.T) {
	for setting, wantReads := range map[string]bool{"true": false, "false": true} {
		t.Run(setting, func(t *testing.T) {
			reads := filter(t, opcode+"0x0c counter")
			attach(t, openTarget, "--set", "immediate_data="+setting)
			copyIn(t, 0, 8<<10)
			if n := reads()[0]; n > 0 != wantReads {
				t.Errorf("the target issued %d RDMA READs", n)
			}
		})
	}
}

func TestFUAAndFlushReachTheTarget(t *testing.T) {
	a := attach(t, openTarget)
	sent := filter(t, fuaWrite+"counter", syncCache+"counter")
	nbdsh := func(code string) { run(t, "/usr/bin/python3", "-m", "nbd", "-u", uri(1), "-c", code) }
	wantSent := func(fua, syncs bool) {
		t.Helper()
		if n := sent(); n[2] > 0 != fua || n[3] > 0 != syncs {
			t.Errorf("sent %d FUA writes and %d flushes", n[2], n[3])
		}
	}
	nbdsh("h.pwrite(b'a' * 4096, 0)")
	wantSent(false, false)
	nbdsh("h.pwrite(b'b' * 4096, 4096, nbd.CMD_FLAG_FUA)")
	wantSent(true, false)
	nbdsh("h.flush()")
	wantSent(true, true)
	wantStored(t, 1, 0, []byte(strings.Repeat("a", 4096)+strings.Repeat("b", 4096)))
	flushes := sent()[3]
	a.stop(t)
	if sent()[3] == flushes {
		t.Error("the logout did not flush")
	}
}

func TestTrim(t *testing.T) {
	attach(t, openTarget)
	for lun := range 2 {
		image := random(4 << 20)
		writeShared(t, "image", image)
		run(t, "nbdcopy", "image", uri(lun))
		run(t, "fio", "--name=trim", "--ioengine=nbd", "--uri="+uri(lun), "--rw=trim", "--bs=256k", "--offset=1m",
			"--size=1m")
		clear(image[1<<20 : 2<<20])
		wantStored(t, lun, 0, image)
	}
}

func TestReadOnly(t *testing.T) {
	before := on(t, "target", "head -c 1M /run/guest/lun0.img | sha256sum")
	attach(t, openTarget, "--read-only")
	writeShared(t, "image", random(1<<20))
	if out, code := try(t, "nbdcopy", "image", uri(0)); code == 0 {
		t.Errorf("nbdcopy wrote to a read-only export:\n%s", out)
	}
	wantText(t, on(t, "target", "head -c 1M /run/guest/lun0.img | sha256sum"), before)
}

// The guest's kernel, not this machine's, then segments our sends and numbers their IPv4 IDs.
func TestFromTheClientGuest(t *testing.T) {
	image := random(4 << 20)
	writeShared(t, "image", image)
	out := on(t, "client", fmt.Sprintf(`cd /tmp
		%s login %s --socket disk.sock --foreground >log 2>&1 &
		until grep -q serving log; do kill -0 $!; sleep 0.1; done
		nbdcopy %s/image '%s'
		kill $!; wait $!; cat log`, program, openTarget, shared, uri(0)))
	wantText(t, out, "initiator 0000000000000000505400fffe000003") // the ID that ib_srp has there
	wantStored(t, 0, 0, image)
}
