package fakesys

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/srpinit/srpinit/internal/backend/kernel/ibsrp"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/wire/scsi"
)

// Unit is a LUN as the target has it. The tree learns of a change only by a scan or a rescan.
type Unit struct {
	Size int64
	// Serial makes its WWID.
	Serial    byte
	Protected bool
	// Reservation is the type of its reservation. Registered says that this host is one of those that it admits.
	Reservation scsi.ReservationType
	Registered  bool
	// Refusal is its answer to all but INQUIRY and REPORT LUNS, unless it is zero.
	Refusal scsi.Sense
	// Unprobed leaves its device node for the test to add.
	Unprobed bool
}

// DefaultUnit is the disk that a new session has at LUN 1.
var DefaultUnit = Unit{Size: 1 << 20}

// Map has every target show u at a LUN.
func (k *Kernel) Map(lun uint64, u Unit) { k.changeUnits(func() { k.units[lun] = u }) }

// Unmap takes a LUN from every target.
func (k *Kernel) Unmap(lun uint64) { k.changeUnits(func() { delete(k.units, lun) }) }

func (k *Kernel) changeUnits(change func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.units = k.unitsLocked()
	change()
}

func (k *Kernel) unitsLocked() map[uint64]Unit {
	switch {
	case k.units != nil:
		return k.units
	case k.NoDisks:
		return map[uint64]Unit{}
	}
	return map[uint64]Unit{1: DefaultUnit}
}

// Say adds a message to the log.
func (k *Kernel) Say(at time.Time, text string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.log = append(k.log, ibsrp.Message{Time: at, Text: text})
}

// Messages implements [ibsrp.Kernel].
func (k *Kernel) Messages() []ibsrp.Message {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Clone(k.log)
}

// Follow implements [ibsrp.Kernel], as on a machine whose log cannot be followed.
func (*Kernel) Follow(context.Context, chan<- struct{}) {}

// Batches returns all that has been sent to disks.
func (k *Kernel) Batches() []ibsrp.Batch {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Clone(k.batches)
}

// Send implements [ibsrp.Kernel].
func (k *Kernel) Send(ctx context.Context, b ibsrp.Batch, lock *os.File) (replies []ibsrp.Reply, err error) {
	if k.Silent {
		if err := k.keep(lock); err != nil {
			return nil, err
		}
		<-ctx.Done()
		return nil, context.Cause(ctx)
	}
	time.Sleep(k.AnswerTime)
	k.mu.Lock()
	defer k.mu.Unlock()
	k.batches = append(k.batches, b)
	found, _ := filepath.Glob(string(k.Tree) + "/sys/class/scsi_host/*/device/*/*[0-9]/block/" + filepath.Base(b.Device))
	if len(found) == 0 {
		return nil, os.ErrNotExist
	}
	lun := lunOf(filepath.Dir(filepath.Dir(found[0])))
	for _, c := range b.Commands {
		replies = append(replies, k.answerLocked(lun, c.CDB))
	}
	return replies, nil
}

// keep holds a lock until [Kernel.Answer], as the helper does while a command is stuck.
func (k *Kernel) keep(lock *os.File) error {
	fd, err := syscall.Dup(int(lock.Fd()))
	if err != nil {
		return err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.stuck = append(k.stuck, os.NewFile(uintptr(fd), "lock"))
	return nil
}

// Answer ends the commands that Silent has left unanswered.
func (k *Kernel) Answer() {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, lock := range k.stuck {
		_ = lock.Close() // nothing was written
	}
	k.stuck = nil
}

func lunOf(dir string) uint64 {
	lun, _ := strconv.ParseUint(dir[strings.LastIndex(dir, ":")+1:], 10, 64) // addUnit has named it
	return lun
}

func (k *Kernel) answerLocked(lun uint64, cdb scsi.CDB) ibsrp.Reply {
	refuse := func(code scsi.SenseCode) ibsrp.Reply {
		return ibsrp.Reply{Status: scsi.CheckCondition, Sense: scsi.Sense{Key: scsi.IllegalRequest, Code: code}}
	}
	u, mapped := k.unitsLocked()[lun]
	if !mapped {
		return refuse(scsi.LUNNotSupported)
	}
	if u.Refusal.Key != 0 && cdb.Opcode() != scsi.OpInquiry && cdb.Opcode() != scsi.OpReportLUNs {
		return ibsrp.Reply{Status: scsi.CheckCondition, Sense: u.Refusal}
	}
	excluded := u.Reservation != 0 && !u.Registered
	switch cdb.Opcode() {
	case scsi.OpInquiry:
		return ibsrp.Reply{Data: u.identification()}
	case scsi.OpServiceActionIn:
		capacity := scsi.Capacity{LastLBA: scsi.LBA(u.Size/4096 - 1), BlockSize: 4096}
		return ibsrp.Reply{Data: capacity.Append(nil)}
	case scsi.OpReserveIn:
		reservation := scsi.Reservation{Type: u.Reservation, Key: 0xabc}
		return ibsrp.Reply{Data: reservation.Append(nil)}
	case scsi.OpReportLUNs:
		list := scsi.LUNList{Total: len(k.unitsLocked())}
		for _, n := range slices.Sorted(maps.Keys(k.unitsLocked())) {
			list.LUNs = append(list.LUNs, scsi.NewLUN(n))
		}
		return ibsrp.Reply{Data: list.Append(nil)}
	case scsi.OpModeSense6:
		if !excluded || u.Reservation.AdmitsReaders() {
			mode := scsi.Mode{WriteProtected: u.Protected}
			return ibsrp.Reply{Data: mode.Append(nil)}
		}
	default:
	}
	if excluded {
		return ibsrp.Reply{Status: scsi.ReservationConflict}
	}
	return refuse(scsi.InvalidOpcode)
}

func (u Unit) identification() []byte {
	page := scsi.VPD{Page: scsi.PageIdentification, Body: scsi.AppendNAA(nil, []byte{0x60, u.Serial})}
	return page.Append(nil)
}

func (k *Kernel) unitDir(host string, lun uint64) string {
	return fmt.Sprintf("%s/sys/class/scsi_host/%s/device/target%s:0:0/%[3]s:0:0:%d", k.Tree, host,
		strings.TrimPrefix(host, "host"), lun)
}

// scanLocked adds the target's units to a host: one LUN, or all for "-".
func (k *Kernel) scanLocked(host, which string) (err error) {
	for lun, u := range k.unitsLocked() {
		if (which == "-" || which == strconv.FormatUint(lun, 10)) && !sysfs.At(k.unitDir(host, lun)).Has("") {
			err = errors.Join(err, k.addUnit(host, lun, u))
		}
	}
	return err
}

// addUnit names LUN 1 of host0 sda, and of host1 sdb. Their LUN 2 is sdac and sdbc.
func (k *Kernel) addUnit(host string, lun uint64, u Unit) error {
	n, _ := strconv.Atoi(strings.TrimPrefix(host, "host")) // addHost has named it
	disk := fmt.Sprintf("sd%c", 'a'+n)
	wwid := "eui." + strings.TrimPrefix(k.Get("sys/class/scsi_host/"+host+"/ioc_guid"), "0x")
	if lun != 1 {
		disk += string(rune('a' + lun))
		wwid += fmt.Sprintf("%02x", lun)
	}
	unit := Tree(k.unitDir(host, lun))
	err := errors.Join(
		unit.Put("", "inquiry \x00", "delete", "timeout 30", "state running", "wwid "+wwid, "vendor evil\x1b[2J",
			"model disk", "block/"+disk+"/queue/logical_block_size 4096"),
		u.show(unit),
	)
	if u.Unprobed {
		return err
	}
	return errors.Join(err, k.Put("dev", disk))
}

// show writes what the kernel reads from a unit at each rescan.
func (u Unit) show(dir Tree) error {
	ro := "ro 0"
	if u.Protected {
		ro = "ro 1"
	}
	disk := sysfs.At(string(dir)).List("block", "*")[0]
	return errors.Join(
		dir.Put("", "vpd_pg83 "+string(u.identification())),
		dir.Put("block/"+disk, fmt.Sprint("size ", u.Size/512), ro),
	)
}
