// Package lvm reads, activates and deactivates volume groups with the system's lvm.
package lvm

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/srpinit/srpinit/internal/linux/blockdev"
	"github.com/srpinit/srpinit/internal/linux/tool"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

// Program is the name of LVM's one program.
const Program = "lvm"

// Group is a volume group. Its IDs have no hyphens.
type Group struct {
	Name, ID string
	// Members is the IDs of its physical volumes, also of those that are missing.
	Members []string
	// Complete says that none is missing.
	Complete bool
	Volumes  []string
}

// Scope is the only devices that lvm may read. It must not be empty. Names in it are unique,
// whatever other disks, clones or paths the machine has.
type Scope []blockdev.Device

// run replaces lvm.conf's filter and the devices file, and leaves global_filter in force. Older releases have no
// --devices. Backups are off, as they would replace those of a local group with the same name.
func (s Scope) run(ctx context.Context, settings, command string, args ...string) ([]byte, error) {
	var filter strings.Builder
	for _, d := range s {
		fmt.Fprintf(&filter, `"a|^%s$|",`, d.Path)
	}
	settings += ` devices{filter=[` + filter.String() + `"r|.*|"] use_devicesfile=0 hints="none"` +
		` obtain_device_list_from_udev=0} backup{backup=0 archive=0} log{report_command_log=0}`
	return tool.Run(ctx, s[0].Root, Program, append([]string{command, "--config", settings}, args...)...)
}

// name has the characters that LVM allows. A name from a disk with any other must reach no command line.
var name = lazyregexp.New(`^[\w+.][\w+.-]{0,126}$`)

// Groups returns the groups that have a member in s. It writes nothing.
func (s Scope) Groups(ctx context.Context) (groups []Group, err error) {
	out, err := s.run(ctx, "", "fullreport", "--readonly", "--reportformat", "json",
		"--configreport", "vg", "-o", "vg_name,vg_uuid,vg_missing_pv_count", "--configreport", "pv", "-o", "pv_uuid",
		"--configreport", "lv", "-o", "lv_name", "--configreport", "pvseg", "-o", "pvseg_start",
		"--configreport", "seg", "-o", "seg_start")
	if err != nil {
		return nil, err
	}
	var result struct {
		Report []struct{ VG, PV, LV []map[string]string }
	}
	if err := json.Unmarshal(out, &result); err != nil {
		return nil, fmt.Errorf("read lvm's report: %w", err)
	}
	for _, r := range result.Report {
		if len(r.VG) == 0 || !name.MatchString(r.VG[0]["vg_name"]) { // physical volumes of no group
			continue
		}
		vg := r.VG[0]
		g := Group{Name: vg["vg_name"], ID: plainID(vg["vg_uuid"]), Complete: vg["vg_missing_pv_count"] == "0"}
		for _, pv := range r.PV {
			g.Members = append(g.Members, plainID(pv["pv_uuid"]))
		}
		for _, lv := range r.LV {
			if name.MatchString(lv["lv_name"]) { // a hidden one is in brackets
				g.Volumes = append(g.Volumes, lv["lv_name"])
			}
		}
		groups = append(groups, g)
	}
	return groups, nil
}

func plainID(id string) string { return strings.ReplaceAll(id, "-", "") }

// activation returns the settings for g. A writable volume cannot lie on a write-protected disk.
func activation(g Group, readOnly bool) string {
	if readOnly {
		return `activation{read_only_volume_list=["` + g.Name + `"]}`
	}
	return ""
}

// Activate activates one volume of g, unless a part of it is missing.
func (s Scope) Activate(ctx context.Context, g Group, volume string, readOnly bool) error {
	_, err := s.run(ctx, activation(g, readOnly), "lvchange", "--activate", "y", "--activationmode", "complete",
		g.Name+"/"+volume)
	return err
}

// Autoactivate activates those volumes of g that the machine's own settings would have udev activate.
func (s Scope) Autoactivate(ctx context.Context, g Group, readOnly bool) error {
	setting, _ := tool.Run(ctx, s[0].Root, Program, "lvmconfig", "global/event_activation") // it fails if that is unset
	if strings.TrimSpace(string(setting)) == "event_activation=0" {
		return fmt.Errorf("lvm.conf turns event_activation off, so %s is not searched", g.Name)
	}
	known, err := tool.Run(ctx, s[0].Root, Program, "vgs", "--readonly", "--noheadings", "-o", "vg_uuid")
	if err != nil {
		return err
	}
	if !strings.Contains(plainID(string(known)), g.ID) {
		return fmt.Errorf("lvm's filter or devices file leaves %s out", g.Name)
	}
	_, err = s.run(ctx, activation(g, readOnly), "vgchange", "--activate", "ay", "--activationmode", "complete", g.Name)
	return err
}

// Deactivate deactivates volumes, each named GROUP/VOLUME. lvm refuses one that is open.
func (s Scope) Deactivate(ctx context.Context, volumes ...string) error {
	_, err := s.run(ctx, "", "lvchange", append([]string{"--activate", "n", "--"}, volumes...)...)
	return err
}
