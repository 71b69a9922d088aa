package ibsrp

import (
	"cmp"
	"maps"
	"slices"
	"strconv"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/linux/sysfs"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

var (
	autoTimers = config.Timers{ReconnectDelay: config.TimerAuto, FastIOFail: config.TimerAuto, DevLoss: config.TimerAuto}
	// moduleTimers is those of an ib_srp that was loaded without options.
	moduleTimers = config.Timers{ReconnectDelay: 10, FastIOFail: 15, DevLoss: 600}
)

// unstatedTimers returns the timers that a new session has if nobody has stated any.
// One that the module's options name is auto, which no session has, as it may be stated at its default.
func (d Driver) unstatedTimers() config.Timers {
	root := sysfs.At(d.Root)
	options := root.Text("proc/cmdline")
	for _, dir := range []string{"etc/modprobe.d", "run/modprobe.d"} {
		for _, name := range root.List(dir, "*.conf") {
			options += "\n" + root.Text(dir+"/"+name)
		}
	}
	t := moduleTimers
	for _, line := range moduleOptions.FindAllString(options, -1) {
		for _, key := range optionKey.FindAllStringSubmatch(line, -1) {
			if timer := timersByName(&t)[key[1]]; timer != nil {
				*timer = config.TimerAuto
			}
		}
	}
	return t
}

var (
	moduleOptions = lazyregexp.New(`(?m)^\s*options\s+ib[_-]srp\s(?:\\\n|.)*|\bib[_-]srp\.\w+=`)
	optionKey     = lazyregexp.New(`(\w+)=`)
)

// adoptChanges takes each timer that differs from what srpinit left as stated, by a module
// option, a udev rule or a write to sysfs. At the login srpinit's own keys win; later, the change does.
func (r *record) adoptChanges(found config.Timers) {
	if r.Applied == nil {
		return
	}
	atLogin := r.Outside == nil
	outside := *cmp.Or(r.Outside, &autoTimers)
	for name, timer := range timersByName(&found) {
		if *timer == *timersByName(r.Applied)[name] {
			continue
		}
		*timersByName(&outside)[name] = *timer
		if !atLogin {
			*timersByName(&r.Timers)[name] = config.TimerAuto
		}
	}
	r.Outside = &outside
}

// StatedTimers returns what was stated for a session of ours, to srpinit or to the kernel.
func (s Session) StatedTimers() config.Timers {
	return cmp.Or(s.record.Outside, &autoTimers).With(s.record.Timers)
}

// Deviation is a value that was stated, and that a session does not have.
type Deviation struct{ Key, Asked, Granted string }

// Deviations compares a session with what r and the module's options state. It cannot see target_can_queue.
func (d Driver) Deviations(s Session, r Request) (found []Deviation) {
	parameters := sysfs.At(d.Root, "sys/module/ib_srp/parameters")
	host := d.class("scsi_host", s.Name)
	asked := make(map[string]int)
	parameterOf := map[string]string{
		"ch_count": "ch_count", "cmd_sg_entries": "cmd_sg_entries", "sg_tablesize": "indirect_sg_entries",
	}
	for key, parameter := range parameterOf {
		if n := int(parameters.Number(parameter)); n > 0 && s.Ours() {
			asked[key] = n
		}
	}
	maps.Copy(asked, r.Options)
	granted := map[string]string{
		"queue_size": host.Text("can_queue"), "max_cmd_per_lun": host.Text("cmd_per_lun"),
		"max_sect": d.maxSectors(s, asked["max_sect"]),
	}
	for _, key := range []string{
		"allow_ext_sg", "ch_count", "cmd_sg_entries", "comp_vector", "sg_tablesize", "tl_retry_count",
	} {
		granted[key] = host.Text(key)
	}
	granted["allow_ext_sg"] = map[string]string{"false": "0", "true": "1"}[granted["allow_ext_sg"]]
	if s.Ours() && s.record.MessageSize > 0 {
		granted[sizeKey] = strconv.Itoa(s.record.MessageSize)
	}
	for _, key := range slices.Sorted(maps.Keys(asked)) {
		if value := strconv.Itoa(asked[key]); granted[key] != "" && granted[key] != value {
			found = append(found, Deviation{key, value, granted[key]})
		}
	}
	return append(found, d.timerDeviations(s, r.Timers)...)
}

// maxSectors returns the lowest limit of a session's disks.
// Sysfs rounds it down to a KiB, which does not count as a deviation from asked.
func (d Driver) maxSectors(s Session, asked int) string {
	disks, _ := d.Disks(s)
	var limits []int
	for _, disk := range disks {
		if kib := int(d.Block(disk.Device).Sysfs().Number("queue/max_sectors_kb")); kib > 0 && kib != asked/2 {
			limits = append(limits, 2*kib)
		}
	}
	if len(limits) == 0 {
		return ""
	}
	return strconv.Itoa(slices.Min(limits))
}

func (d Driver) timerDeviations(s Session, stated config.Timers) (found []Deviation) {
	granted, err := d.Timers(s)
	if err != nil {
		return nil
	}
	sources := []config.Timers{stated}
	if stored, _ := d.load(s); stored != nil && stored.Outside != nil {
		sources = append(sources, *stored.Outside)
	}
	if s.Ours() {
		sources = append(sources, s.record.Timers) // an earlier login's
	}
	for _, name := range []string{reconnectDelay, fastIOFail, devLoss} {
		got := *timersByName(&granted)[name]
		for _, source := range sources {
			asked := *timersByName(&source)[name]
			deviation := Deviation{name, asked.String(), got.String()}
			if asked != config.TimerAuto && asked != got && !slices.Contains(found, deviation) {
				found = append(found, deviation)
			}
		}
	}
	return found
}
