package config

import (
	"errors"
	"fmt"
	"strings"

	"github.com/srpinit/srpinit/connection"
	"github.com/srpinit/srpinit/internal/support/hexid"
	"github.com/srpinit/srpinit/ioc"
	"github.com/srpinit/srpinit/mad"
)

const rootPathScheme = "ib_srp:"

func (t *Target) parseRootPath(s string) error {
	t.Class, t.LUNs = ioc.ClassSRP, []uint64{0}
	fields := []struct {
		name     string
		required bool
		parse    func(string) error
	}{
		{"SGID", false, into(&t.SGID, hexid.GID)},
		{"INIT_EXT", false, func(v string) error { return t.setKey("initiator_ext", v) }},
		{"INIT_GUID", false, into(&t.InitiatorGUID, hexid.Parse[mad.GUID])},
		{"DGID", true, into(&t.DGID, hexid.GID)},
		{"PKEY", false, into(&t.PKey, hexid.PKey)},
		{"SERVICE_ID", true, into(&t.ServiceID, hexid.Parse[connection.ServiceID])},
		{"LUN", false, into(&t.LUNs[0], parseLUN)},
		{"ID_EXT", true, into(&t.IDExt, hexid.Parse[ioc.Extension])},
		{"IOC_GUID", true, into(&t.IOCGUID, hexid.Parse[mad.GUID])},
	}
	values := strings.Split(s, ":")
	if len(values) != len(fields) {
		return fmt.Errorf("it has %d fields, and needs all nine of "+
			"ib_srp:SGID:INIT_EXT:INIT_GUID:DGID:PKEY:SERVICE_ID:LUN:ID_EXT:IOC_GUID", len(values))
	}
	for i, f := range fields {
		if value := strings.TrimSpace(values[i]); value != "" {
			if err := f.parse(value); err != nil {
				return fmt.Errorf("%s: %w", f.name, err)
			}
		} else if f.required {
			return fmt.Errorf("%s is empty", f.name)
		}
	}
	return nil
}

// parseLUN reads iPXE's notation: up to four levels in hex, the first level first.
func parseLUN(s string) (number uint64, err error) {
	levels := strings.Split(s, "-")
	if len(levels) > 4 {
		return 0, errors.New("a LUN has at most four levels")
	}
	for i, text := range levels {
		level, err := hexid.Parse[uint16](text)
		if err != nil {
			return 0, err
		}
		number |= uint64(level) << (16 * i)
	}
	return number, nil
}

// into turns a parser into one that stores its result.
func into[T any](field *T, parse func(string) (T, error)) func(string) error {
	return func(s string) (err error) {
		*field, err = parse(s)
		return err
	}
}
