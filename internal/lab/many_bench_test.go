//go:build lab

package lab

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/srpinit/srpinit/internal/bench/table"
	"github.com/srpinit/srpinit/internal/lab/labtest"
	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/support/ctxtime"
	"github.com/srpinit/srpinit/internal/support/fanout"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

const (
	// manyDisks includes the lab's own two.
	manyDisks, ownDisks = 72, 2
	manyPoll            = 20 * time.Millisecond
)

// manyTimes is what a role in the client prints.
type manyTimes struct{ Login, Takeover, Logout time.Duration }

// BenchmarkPathManyDisks times a session of many ublk disks, and one that is made and deleted through ib_srp's own
// files in sysfs. A login ends when every disk can be opened, and a logout when all have gone.
func BenchmarkPathManyDisks(b *testing.B) {
	on(b, "target", roleCommand(b, "map-many"))
	defer on(b, "target", roleCommand(b, "unmap-many"))
	measure := func(role string) (times manyTimes) {
		check.NoError(b, json.Unmarshal([]byte(on(b, "client", roleCommand(b, role))), &times))
		return times
	}
	const peer = "`ib_srp`"
	login := table.Race{Work: fmt.Sprintf("Logging in to %d ublk disks", manyDisks), Peer: peer, Goal: 2}
	logout := table.Race{Work: "Logging out of them", Peer: peer, Goal: 2}
	var takeover table.Rounds
	for range *deviceRounds {
		ours := measure("many-ublk")
		on(b, "client", "while grep -qs srpinit /proc/[0-9]*/comm; do sleep 0.2; done") // the daemon has UDP port 4791
		run(b, "srplab", "rdma", "on")
		theirs := measure("many-kernel")
		run(b, "srplab", "rdma", "off")
		login.Add(ours.Login, theirs.Login)
		logout.Add(ours.Logout, theirs.Logout)
		takeover = append(takeover, ours.Takeover.Seconds())
	}
	on(b, "client", "rmmod ib_srp")
	login.Report(b)
	logout.Report(b)
	table.Limit(b, "From a SIGKILL of the daemon until each of them has done a write and a read", takeover, 5*time.Second)
}

func manyStore(lun int) string {
	return fmt.Sprint("/sys/kernel/config/target/core/fileio_0/many", lun)
}

// manyMappings returns a LUN's directory in the port group, and that in the ACL of [openTarget].
func manyMappings(lun int) (inGroup, inACL string) {
	return fmt.Sprint(portGroup, "/lun/lun_", lun), fmt.Sprint(portGroup, "/acls/192.0.2.2/lun_", lun)
}

// mapManyLUNs runs in the target. A shell would take half a minute there.
func mapManyLUNs() (err error) {
	for lun := ownDisks; lun < manyDisks && err == nil; lun++ {
		store := manyStore(lun)
		inGroup, inACL := manyMappings(lun)
		set := func(name, format string) error { return os.WriteFile(store+name, fmt.Appendf(nil, format, lun), 0) }
		err = errors.Join(os.Mkdir(store, 0o755),
			set("/control", "fd_dev_name=/tmp/many%d.img,fd_dev_size=16777216,fd_buffered_io=1"),
			os.WriteFile(store+"/enable", []byte("1"), 0),
			set("/wwn/vpd_unit_serial", "5b1ac%03x-0000-0000-0000-000000000000"),
			os.Mkdir(inGroup, 0o755), os.Symlink(store, inGroup+"/disk"),
			os.Mkdir(inACL, 0o755), os.Symlink(inGroup, inACL+"/lun"))
	}
	return err
}

func unmapManyLUNs() (err error) {
	for lun := ownDisks; lun < manyDisks; lun++ {
		inGroup, inACL := manyMappings(lun)
		file := fmt.Sprintf("/tmp/many%d.img", lun)
		for _, path := range []string{inACL + "/lun", inACL, inGroup + "/disk", inGroup, manyStore(lun), file} {
			err = errors.Join(err, os.Remove(path))
		}
	}
	return err
}

// timed runs a step, unless an earlier one has failed.
func timed(err *error, step func() error) time.Duration {
	began := time.Now()
	if *err == nil {
		*err = step()
	}
	return time.Since(began)
}

func timeManyOnUblk() (err error) {
	var times manyTimes
	srpinit := func(args ...string) func() error {
		return func() error {
			_, err := labtest.Output(clientProgram, args...)
			return err
		}
	}
	times.Login = timed(&err, srpinit("login", "--frontend", "ublk", openTarget))
	devices, _ := filepath.Glob("/dev/ublkb*") // the pattern is good
	devices = slices.DeleteFunc(devices, func(device string) bool { return strings.Contains(device, "p") })
	if err == nil && len(devices) != manyDisks {
		err = fmt.Errorf("there are %d disks", len(devices))
	}
	if err == nil {
		times.Takeover, err = timeTakeover(devices)
	}
	times.Logout = timed(&err, srpinit("logout", "--all"))
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(times)
}

// timeTakeover kills the daemon, and then writes a block to each device and reads it back.
func timeTakeover(devices []string) (took time.Duration, err error) {
	lock, err := os.ReadFile("/run/srpinit/daemon.lock")
	if err != nil {
		return 0, err
	}
	pid, err := strconv.Atoi(strings.TrimSpace(string(lock)))
	if err != nil {
		return 0, err
	}
	var files []*os.File
	defer func() {
		for _, f := range files {
			err = errors.Join(err, f.Close())
		}
	}()
	for _, device := range devices {
		f, err := os.OpenFile(device, os.O_RDWR|unix.O_DIRECT, 0)
		if err != nil {
			return 0, err
		}
		files = append(files, f)
	}
	took = timed(&err, func() error {
		if err := unix.Kill(pid, unix.SIGKILL); err != nil {
			return err
		}
		return errors.Join(fanout.Map(len(files), files, writeAndRead)...)
	})
	return took, err
}

func writeAndRead(f *os.File) error {
	const block, offset = 4096, 1 << 20
	aligned, err := unix.Mmap(-1, 0, 2*block, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return err
	}
	written, read := aligned[:block], aligned[block:]
	copy(written, random(block))
	if _, err := f.WriteAt(written, offset); err != nil {
		return err
	}
	if _, err := f.ReadAt(read, offset); err != nil {
		return err
	}
	if !bytes.Equal(read, written) {
		return fmt.Errorf("%s returns other data", f.Name())
	}
	return nil
}

func timeManyInKernel() (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	awaitMatches := func(pattern string, want int) ([]string, error) {
		for ; ctx.Err() == nil; ctxtime.Sleep(ctx, manyPoll) {
			if found, _ := filepath.Glob(pattern); len(found) == want {
				return found, nil
			}
		}
		return nil, fmt.Errorf("%s never had %d matches", pattern, want)
	}
	var times manyTimes
	times.Login = timed(&err, func() error {
		if err := os.WriteFile("/sys/class/infiniband_srp/srp-rxe0-1/add_target", []byte(statedTarget), 0); err != nil {
			return err
		}
		disks, err := awaitMatches("/sys/block/sd*", manyDisks)
		for _, disk := range disks {
			device := blockdev.Device{Path: "/dev/" + filepath.Base(disk)}
			for device.Touch() != nil && ctx.Err() == nil {
				ctxtime.Sleep(ctx, manyPoll)
			}
		}
		return errors.Join(err, ctx.Err())
	})
	times.Logout = timed(&err, func() error {
		port, err := awaitMatches("/sys/class/srp_remote_ports/port-*/delete", 1)
		if err != nil {
			return err
		}
		if err := os.WriteFile(port[0], []byte("1"), 0); err != nil {
			return err
		}
		_, err = awaitMatches("/sys/class/srp_host/host*", 0)
		if err == nil {
			_, err = awaitMatches("/sys/block/sd*", 0)
		}
		return err
	})
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(times)
}
