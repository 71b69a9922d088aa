//go:build lab

package lab

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/connection/roce"
	"github.com/srpinit/srpinit/internal/target"
	"github.com/srpinit/srpinit/internal/testutil/check"
	"github.com/srpinit/srpinit/internal/wire/ib"
	"github.com/srpinit/srpinit/internal/wire/srp"
	"github.com/srpinit/srpinit/login"
)

const addTarget = "/sys/class/infiniband_srp/srp-rxe0-1/add_target"

// startKernelRDMA loads ib_srp in the client, with module options.
func startKernelRDMA(t *testing.T, options ...string) {
	t.Helper()
	on(t, "client", "chroot /run/guest /bin/busybox modprobe ib_srp "+strings.Join(options, " "))
	run(t, "srplab", "rdma", "on")
	t.Cleanup(func() {
		run(t, "srplab", "rdma", "off")
		on(t, "client", "rmmod ib_srp")
	})
}

// kernelVerifies has ib_srp log in, check the disk's identity, pass fio, trim and log out.
// Then fio must find the same blocks in the embedded target's file.
func kernelVerifies(t *testing.T, line, file, wwid string, blockSize int) {
	t.Helper()
	job := fioJob("16m")
	out := on(t, "client", fmt.Sprintf(`echo %s >%s
		until [ -b /dev/sda ] && [ "$(cat /sys/block/sda/size)" != 0 ]; do sleep 0.1; done
		echo disk $(cat /sys/block/sda/device/wwid /sys/block/sda/{size,queue/logical_block_size,queue/fua})
		fio %s --filename=/dev/sda --direct=1 --ioengine=libaio --fsync=64
		%s
		blkdiscard -f -o 16M /dev/sda
		echo 1 >$(echo /sys/class/srp_remote_ports/port-*/delete)
		while [ -e /sys/block/sda ] || compgen -G '/sys/class/scsi_host/host*' >/dev/null; do sleep 0.1; done`,
		line, addTarget, strings.Join(job, " "), roleCommand(t, "scatter")))
	wantText(t, out, fmt.Sprintf("disk %s %d %d 1\n", wwid, kernelDiskSize/512, blockSize), "err= 0", "READ:")
	wantText(t, run(t, "fio", append(job, "--verify_only", "--filename="+file)...), "err= 0", "READ:")
	run(t, "cmp", "--ignore-initial=16M:0", "--bytes=16M", file, "/dev/zero")
}

// readScattered reads two pages into one, so that the command has two segments.
// fio's buffers may happen to be contiguous.
func readScattered() error {
	fd, err := unix.Open("/dev/sda", unix.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	page, err := unix.Mmap(-1, 0, unix.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	_, err = unix.Preadv(fd, [][]byte{page, page}, 0)
	return errors.Join(err, unix.Munmap(page))
}

const kernelDiskSize = 32 << 20

func kernelDisk(t *testing.T) string {
	t.Helper()
	writeShared(t, "served.img", random(kernelDiskSize))
	return filepath.Join(shared, "served.img")
}

// Both halves of ib_srpt's port ID are equal, so only ib_srp can witness their order.
func TestSmokeKernelInitiatorWithOldClass(t *testing.T) {
	file := kernelDisk(t)
	disk, err := target.OpenDisk(file, target.DiskOptions{BlockSize: 512})
	check.NoError(t, err)
	defer disk.Close()
	endpoint, err := roce.Open(hostAddr, roce.Config{})
	check.NoError(t, err)
	requests := make(chan srp.LoginReq, 16)
	served := target.Serve(endpoint, target.Config{
		Controllers: []target.Controller{{
			Slot: 1, Profile: ib.IOControllerProfile{GUID: 0x1111222233334444, IOClass: srp.ClassRev10},
			Services: []target.Service{{ID: 0x99, IDExt: 0xaaaabbbbccccdddd, Disks: []*target.Disk{disk}}},
		}},
		Screen: func(req *srp.LoginReq) *connection.RejectError {
			requests <- *req
			return nil
		},
	})
	defer served.Close()
	startKernelRDMA(t)

	const line = "id_ext=aaaabbbbccccdddd,ioc_guid=1111222233334444,initiator_ext=5555666677778888,dest=192.0.2.1:5555"
	if out, code := try(t, "srplab", "on", "client", "echo "+line+" >"+addTarget); code == 0 {
		t.Fatalf("a login with the new order was accepted:\n%s", out)
	}
	newOrder := <-requests
	kernelVerifies(t, line+",io_class=ff00", file, disk.WWID(), 512)
	oldOrder := <-requests
	check.Equal(t, oldOrder.Target.String(), "1111222233334444aaaabbbbccccdddd")

	for class, kernel := range map[ib.IOClass]srp.LoginReq{srp.ClassRev16: newOrder, srp.ClassRev10: oldOrder} {
		ours := login.Identity{GUID: 0x505400fffe000003, Ext: 0x5555666677778888}
		initiator, port, err := ours.PortIDs(login.Target{
			IOCGUID: 0x1111222233334444, IDExt: 0xaaaabbbbccccdddd, Class: class,
		})
		check.NoError(t, err)
		check.Equal(t, initiator, kernel.Initiator)
		check.Equal(t, port, kernel.Target)
	}
	check.Equal(t, endpoint.Stats().Damaged, 0)
}

func TestKernelInitiator(t *testing.T) {
	// These make ib_srp use indirect descriptors, and avoid a fault in rxe that ends a connection under loss.
	unregistered := []string{"register_always=N", "never_register=Y"}
	for _, tc := range []struct {
		name, listen string
		blockSize    int
		lossy        bool
		options      []string
	}{
		{"IPv4", "192.0.2.1:5555", 512, false, nil},
		{"IPv6 with 4096-byte blocks", "[2001:db8::1]:7", 4096, false, nil},
		{"indirect descriptors", "192.0.2.1:5555", 512, false, unregistered},
		{"with loss", "192.0.2.1:5555", 512, true, unregistered},
	} {
		t.Run(tc.name, func(t *testing.T) {
			file := kernelDisk(t)
			var served struct {
				IOCGUID string `json:"ioc_guid"`
				IDExt   string `json:"id_ext"`
				LUNs    []struct{ WWID string }
			}
			s := start(t, &served, "target", "--listen", tc.listen, "--block-size", fmt.Sprint(tc.blockSize), file)
			startKernelRDMA(t, tc.options...)
			if tc.lossy {
				lose(t, "client")
			} else if tc.options != nil {
				indirect := filter(t, opcode+"4 @th,160,8 2 @th,200,8 { 0x02, 0x20 } counter")
				t.Cleanup(func() { check.That(t, indirect()[0] > 0, "no command had an indirect descriptor") })
			}
			line := fmt.Sprintf("'id_ext=%s,ioc_guid=%s,dest=%s'", served.IDExt, served.IOCGUID, tc.listen)
			kernelVerifies(t, line, file, served.LUNs[0].WWID, tc.blockSize)
			s.stop(t)
			check.Equal(t, strings.Count(s.stderr.String(), "logged in"), 1) // the kernel never had to reconnect
		})
	}
}
