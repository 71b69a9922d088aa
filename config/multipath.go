package config

import (
	"fmt"
	"strings"
)

// Multipath says what a mount does about the paths of one of the kernel's disks.
type Multipath string

// The choices. Each uses a dm-multipath device that is there already.
const (
	// MultipathAuto asks multipathd to join several paths, and falls back to one path with a warning.
	MultipathAuto Multipath = "auto"
	// MultipathRequired asks even for one path, and mounts nothing but a map.
	MultipathRequired Multipath = "required"
	// MultipathOff asks for nothing, and uses one path without a warning.
	MultipathOff Multipath = "off"
)

func (c *Config) setMultipath(value string) error {
	on, err := parseBool(value)
	switch choice := Multipath(strings.ToLower(value)); {
	case choice == MultipathAuto || choice == MultipathRequired:
		c.Multipath = choice
	case err == nil && !on:
		c.Multipath = MultipathOff
	case err == nil:
		return fmt.Errorf("%.64q could mean auto or required; write one of those", value)
	default:
		return fmt.Errorf("%.64q is not auto, required or off", value)
	}
	return nil
}
