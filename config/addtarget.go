package config

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"strings"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/support/hexid"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

// optionRanges is the decimal keys of Linux 6.12, with the values that it accepts.
var optionRanges = map[string]struct{ min, max int }{
	"allow_ext_sg":     {0, 1},
	"ch_count":         {1, math.MaxInt32},
	"cmd_sg_entries":   {1, 255},
	"comp_vector":      {0, math.MaxInt32},
	"max_cmd_per_lun":  {1, math.MaxInt32},
	"max_it_iu_size":   {0, math.MaxInt32},
	"max_sect":         {1, math.MaxInt32},
	"queue_size":       {1, math.MaxInt32},
	"sg_tablesize":     {1, 2048},
	"target_can_queue": {1, math.MaxInt32},
	"tl_retry_count":   {2, 7},
}

func (t *Target) parseAddTarget(line string) error {
	t.Class = ioc.ClassSRP
	seen := make(map[string]string)
	for item := range strings.FieldsFuncSeq(line, func(r rune) bool { return r == ',' || r == '\n' }) {
		item = strings.TrimSpace(item)
		if item == "" {
			continue
		}
		key, value, _ := strings.Cut(item, "=")
		key = strings.ToLower(strings.TrimSpace(key))
		value = strings.TrimSpace(value)
		if err := t.setKey(key, value); err != nil {
			return fmt.Errorf("key %.64q: %w", key, err)
		}
		// srp_daemon repeats options, and the last wins. Two IDs are two targets run together.
		if _, option := optionRanges[key]; !option && seen[key] != "" && !strings.EqualFold(seen[key], value) {
			return fmt.Errorf("%s has two values; give each target as an argument of its own", key)
		}
		seen[key] = value
	}

	required := []string{"id_ext", "ioc_guid", "dgid", "service_id"}
	switch {
	case t.Port != 0 && seen["dgid"] != "":
		return errors.New("dest (RDMA CM) and dgid (IB CM) exclude each other")
	case t.Port != 0:
		required = required[:2]
	case seen["dgid"] == "":
		required[2] = "dest or dgid"
	}
	for _, key := range required {
		if seen[key] == "" {
			return fmt.Errorf("%s is missing", key)
		}
	}
	return nil
}

func (t *Target) setKey(key, value string) (err error) {
	switch key {
	case "id_ext":
		t.IDExt, err = hexid.Parse[ioc.Extension](value)
	case "ioc_guid":
		t.IOCGUID, err = hexid.Parse[mad.GUID](value)
	case "dgid":
		t.DGID, err = hexid.GID(value)
	case "pkey":
		t.PKey, err = hexid.PKey(value)
	case "service_id":
		t.ServiceID, err = hexid.Parse[connection.ServiceID](value)
	case "io_class":
		t.Class, err = hexid.Class(value)
	case "initiator_ext":
		t.InitiatorExt = new(ioc.Extension)
		*t.InitiatorExt, err = hexid.Parse[ioc.Extension](value)
	case "dest":
		err = t.parseDestination(value)
	case "src":
		var host string
		host, _, err = ParseHost(strings.TrimSuffix(value, ":0"))
		if err == nil {
			t.Source, err = netip.ParseAddr(host)
		}
	default:
		err = t.setOption(key, value)
	}
	return err
}

func (t *Target) setOption(key, value string) error {
	r, known := optionRanges[key]
	if !known {
		return errors.New("add_target has no such key")
	}
	n, err := strconv.Atoi(value)
	if err != nil || n < r.min || n > r.max {
		return fmt.Errorf("%.64q is not a decimal number from %d to %d", value, r.min, r.max)
	}
	if t.Options == nil {
		t.Options = make(map[string]int)
	}
	t.Options[key] = n
	return nil
}
