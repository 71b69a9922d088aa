package config

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/srpinit/srpinit/internal/support/defaults"
	"github.com/srpinit/srpinit/session"
)

// Service tunes sessions that recover, and the daemon.
type Service struct {
	// Recovery lacks its functions, and Persist.
	Recovery session.Recovery
	// ForegroundLimit replaces Recovery.Limit where a process serves its own socket, and exits at that limit.
	ForegroundLimit time.Duration
	// Silence replaces PathTimeout.
	Silence time.Duration
	// Buffers is the high-water mark of one session's block devices, in bytes.
	Buffers int
	// RunDir holds the daemon's socket and state. It is empty for the usual place.
	RunDir string
	// PathPolicy says how a disk's I/O is spread over its paths.
	PathPolicy PathPolicy `json:",omitzero"`
	// Channels is how many channels each path has. Zero leaves that to srpinit.
	Channels int `json:",omitzero"`
}

func (s *Service) tunables() []tunable {
	const ms = time.Millisecond
	limit := duration("recovery.limit", &s.Recovery.Limit, defaults.RecoveryLimit, ms, 365*24*time.Hour)
	return []tunable{
		{limit.key, limit.initial, func(value string) (string, error) {
			if slices.Contains([]string{"never", "off", "none"}, strings.ToLower(value)) {
				return "", nil
			}
			if d, err := parseDuration(value); err == nil && d <= 0 {
				return "", fmt.Errorf("%.64q could mean at once or never; write 1ms or never", value)
			}
			return limit.set(value)
		}},
		duration("recovery.silence", &s.Silence, defaults.Silence, 100*ms, 24*time.Hour),
		duration("recovery.keepalive", &s.Recovery.Keepalive, defaults.Keepalive, 10*ms, time.Hour),
		duration("recovery.packet_lifetime", &s.Recovery.PacketLifetime, defaults.PacketLifetime, ms, time.Hour),
		duration("recovery.abort_timeout", &s.Recovery.AbortTimeout, defaults.AbortTimeout, 10*ms, time.Hour),
		boolean("recovery.lun_reset", false, func(on bool) { s.Recovery.LUNReset = on }),
		choice("path_policy", string(PathLeastWork), s.setPathPolicy),
		s.channels(),
		size("buffers", &s.Buffers, 16<<20, 256<<10, 1<<30),
		choice("run_dir", "", func(value string) (err error) {
			if value != "" {
				s.RunDir, err = filepath.Abs(value)
			}
			return err
		}),
	}
}
