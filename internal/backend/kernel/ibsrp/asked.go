package ibsrp

import "slices"

// AskedFor reports whether the session is meant to show a LUN. That is every one, unless its logins have named some.
func (s Session) AskedFor(lun uint64) bool {
	return !s.Ours() || len(s.record.LUNs) == 0 || slices.Contains(s.record.LUNs, lun)
}
