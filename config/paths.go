package config

import (
	"fmt"
	"strings"
)

// PathPolicy says how a userspace session spreads a disk's I/O over its paths.
type PathPolicy string

// The policies.
const (
	// PathLeastWork sends each request on the optimized path that has the least work outstanding.
	PathLeastWork PathPolicy = "least-work"
	// PathFailover uses one path until that fails.
	PathFailover PathPolicy = "failover"
)

// maxChannels is our choice. A channel beyond the number of processors gains nothing.
const maxChannels = 64

func (s *Service) setPathPolicy(value string) error {
	for _, policy := range []PathPolicy{PathLeastWork, PathFailover} {
		if plainKey(value) == plainKey(string(policy)) {
			s.PathPolicy = policy
			return nil
		}
	}
	return fmt.Errorf("%.64q is not least-work or failover", value)
}

// channels takes a number, or auto for zero.
func (s *Service) channels() tunable {
	number := ranged("channels", &s.Channels, 1, 1, maxChannels, "auto or "+wholeNumber, parseWhole)
	return tunable{number.key, "auto", func(value string) (string, error) {
		if strings.EqualFold(value, "auto") {
			s.Channels = 0
			return "", nil
		}
		return number.set(value)
	}}
}
