package config

import (
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

// Source names a file system's place on an SRP disk.
type Source struct {
	// Kind is WWID, UUID, LABEL, PARTUUID, PARTLABEL, DEVICE for a path in /dev, or in a boot SOLE.
	// If it is empty, Value is a target's name, and LUN counts.
	Kind, Value string
	LUN         uint64
	// Partition is the number of one on the disk that a WWID or a LUN names, or zero.
	Partition int
}

func (s Source) String() (text string) {
	switch s.Kind {
	case "":
		text = fmt.Sprintf("%s/%d", s.Value, s.LUN)
	case "DEVICE":
		text = s.Value
	case "SOLE":
		text = fmt.Sprintf("the one file system on %s/%d", s.Value, s.LUN)
	default:
		text = s.Kind + "=" + s.Value
	}
	if s.Partition != 0 {
		text += fmt.Sprint("-part", s.Partition)
	}
	return text
}

var (
	sourceKinds = []string{"WWID", "UUID", "LABEL", "PARTUUID", "PARTLABEL"}
	// partitioned is udev's notation.
	partitioned = lazyregexp.New(`(?i)^(.+)-part([1-9]\d{0,2})$`)
	uuid        = lazyregexp.New(`^[[:xdigit:]][[:xdigit:]-]{7,35}$`)
)

const (
	maxSource = 256
	byID      = "/dev/disk/by-id/"
)

func parseSource(text string) (s Source, err error) {
	s = splitSource(text)
	if m := partitioned.FindStringSubmatch(s.Value); m != nil && (s.Kind == "" || s.Kind == "WWID") {
		s.Value = m[1]
		s.Partition, _ = strconv.Atoi(m[2]) // three digits
	}
	if s.Kind == "" {
		var number string
		s.Value, number, _ = strings.Cut(s.Value, "/")
		s.LUN, err = strconv.ParseUint(number, 10, 64)
	}
	switch {
	case err != nil || s.Value == "" || len(s.Value) > maxSource:
		return s, fmt.Errorf("%.64q is not WWID=, UUID=, LABEL=, PARTUUID= or PARTLABEL= with a value, "+
			"nor a path in /dev, nor TARGET/LUN", text)
	case strings.HasSuffix(s.Kind, "UUID") && !uuid.MatchString(s.Value):
		return s, fmt.Errorf("%.64q is not a UUID as blkid prints it", s.Value)
	}
	return s, plainText(s.Value)
}

// splitSource finds the kind and the value, which still has its LUN and partition. An unknown tag has no value.
func splitSource(text string) Source {
	if name := path.Clean(text); strings.HasPrefix(name, "/dev/") {
		return sourceOfPath(name)
	}
	tag, value, tagged := strings.Cut(text, "=")
	if !tagged {
		if wwid, ok := wwidOfLink(text); ok && !strings.Contains(text, "/") {
			return Source{Kind: "WWID", Value: wwid}
		}
		return Source{Value: text}
	}
	tag = strings.ToUpper(strings.TrimSpace(tag))
	value = strings.TrimSpace(value)
	if n := len(value); n >= 2 && value[0] == '"' && value[n-1] == '"' { // as blkid prints it
		value = value[1 : n-1]
	}
	switch {
	case value == "":
	case tag == "ID": // mount's tag for a name in by-id
		return sourceOfPath(byID + value)
	case tag == "WWID":
		if wwid, ok := wwidOfLink(strings.TrimPrefix(value, byID)); ok {
			value = wwid
		}
		return Source{Kind: tag, Value: value}
	case slices.Contains(sourceKinds, tag):
		return Source{Kind: tag, Value: unescape(strings.ReplaceAll(value, `\040`, " "))} // fstab's blank
	}
	return Source{}
}

var (
	udevLink   = lazyregexp.New(`^/dev/disk/by-(uuid|label|partuuid|partlabel)/(.+)$`)
	udevEscape = lazyregexp.New(`\\x[[:xdigit:]]{2}`)
	// mapNamedByWWID has the partition delimiters of the distributions: -part, p, and none.
	mapNamedByWWID = lazyregexp.New(`^/dev/(?:mapper/|disk/by-id/dm-name-)` +
		`(36[[:xdigit:]]{31}|2[[:xdigit:]]{32}|[23][[:xdigit:]]{16})(?:(?:-part|p)?([1-9]\d{0,2}))?$`)
)

// unescape reads udev's notation for a byte, which dracut also takes in a tag.
func unescape(value string) string {
	return udevEscape.ReplaceAllStringFunc(value, func(escape string) string {
		text, _ := strconv.Unquote(`"` + escape + `"`) // the pattern has checked it
		return text
	})
}

// sourceOfPath prefers what the name says of the disk, because that needs neither udev nor multipathd.
func sourceOfPath(name string) Source {
	if m := udevLink.FindStringSubmatch(name); m != nil {
		return Source{Kind: strings.ToUpper(m[1]), Value: unescape(m[2])}
	}
	if m := mapNamedByWWID.FindStringSubmatch(name); m != nil {
		return Source{Kind: "WWID", Value: withPartition(m[1], m[2])}
	}
	if wwid, ok := wwidOfLink(strings.TrimPrefix(name, byID)); ok {
		return Source{Kind: "WWID", Value: wwid}
	}
	return Source{Kind: "DEVICE", Value: name}
}

// linkWithWWID has the names in by-id of the daemon, udev and multipath. After scsi-, a digit is the WWID's type.
var linkWithWWID = lazyregexp.New(`^(?:srp-(.+)|wwn-(.+)|` +
	`scsi-((?:[123]|(?i:naa|eui|t10)\.|0x|6[[:xdigit:]]{31}).*)|` +
	`dm-uuid-(?:part([1-9]\d{0,2})-)?mpath-([123].+))$`)

// wwidOfLink returns the WWID in a link's name, with any partition in udev's notation.
func wwidOfLink(name string) (string, bool) {
	m := linkWithWWID.FindStringSubmatch(name)
	if m == nil {
		return "", false
	}
	return withPartition(m[1]+m[2]+m[3]+m[5], m[4]), true
}

func withPartition(name, number string) string {
	if number == "" {
		return name
	}
	return name + "-part" + number
}

var kernelDeviceName = lazyregexp.New(`^/dev/[^/]+$`)

func (c *Config) warnOfUnstableSources() {
	for _, m := range c.Mounts {
		sources := []Source{m.Source}
		for _, container := range m.Containers() {
			sources = append(sources, container.Source)
		}
		for _, s := range slices.Compact(sources) {
			if s.Kind == "DEVICE" && kernelDeviceName.MatchString(s.Value) {
				c.Warnings = append(c.Warnings, fmt.Sprintf(
					"%v may be another disk after each login; name the source of %s by its WWID or UUID", s, m.Path))
			}
		}
	}
}
