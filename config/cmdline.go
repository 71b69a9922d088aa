package config

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/srpinit/srpinit/internal/support/kernelargs"
	"github.com/srpinit/srpinit/internal/support/lazyregexp"
)

// Cmdline is what a kernel command line says about a boot.
type Cmdline struct {
	// Target has the paths of all srp.target words, and may have none.
	Target Entry
	// Root has no Source unless root= is given, and no Path.
	Root Mount
	Init string
	IPs  []IP
	// BootMAC is PXE's BOOTIF, with colons and without Ethernet's type. It is not checked.
	BootMAC string
	// RXE is the interfaces to put soft RoCE on.
	RXE   []string
	Kexec bool
	// Set is the tunables, as items for [Sources.Set].
	Set []string
}

// BootName is the name of the target that the boot is from.
const BootName = "boot"

// ParseCmdline reads a kernel command line. It ignores the words that are not its own.
// It refuses any of its own that it cannot follow, whether or not a boot would need that word.
func ParseCmdline(line string) (c Cmdline, err error) {
	all, err := kernelargs.Split(line)
	if err != nil {
		return c, err
	}
	c.Target = Entry{Name: BootName, Frontend: "auto"}
	mode := "ro"
	for i := 0; i < len(all) && err == nil; i++ {
		key, value, keyed := all[i].Cut()
		if !keyed && (key == "ro" || key == "rw") {
			mode = key
			continue
		}
		err = c.set(key, value)
		if err != nil {
			err = fmt.Errorf("%.64s: %w", key, err)
		}
	}
	c.Root.Options = strings.TrimSuffix(mode+","+c.Root.Options, ",")
	if len(c.RXE) > 0 && c.Target.Frontend == "auto" {
		c.Target.Frontend = "kernel"
	}
	if err == nil {
		_, err = Load(Sources{Set: c.Set})
	}
	if err != nil {
		return Cmdline{}, fmt.Errorf("the kernel command line: %w", err)
	}
	return c, nil
}

func (c *Cmdline) set(key, value string) error {
	if own, ok := strings.CutPrefix(strings.ToLower(key), "srp."); ok {
		return c.setOwn(plainKey(own), value)
	}
	switch key {
	case "root":
		return c.setRoot(value)
	case "netroot":
		if strings.HasPrefix(strings.ToLower(value), rootPathScheme) {
			return c.Target.addAddress(value)
		}
	case "rootfstype":
		if strings.Contains(value, ",") { // the disk says which of them
			value = "auto"
		}
		return c.Root.setType(value)
	case "rootflags":
		var options mountOptions
		err := options.add(value)
		c.Root.Options = options.String()
		return err
	case "init":
		c.Init = value
		return plainText(value)
	case kernelargs.BootIf:
		c.BootMAC = strings.ReplaceAll(strings.ToLower(strings.TrimPrefix(value, "01-")), "-", ":")
	case "ip":
		ip, err := parseIP(value)
		c.IPs = append(c.IPs, ip)
		return err
	}
	return nil
}

var bareSeconds = lazyregexp.New(`^\d+$`)

func (c *Cmdline) setOwn(key, value string) (err error) {
	switch kernelargs.ParameterOf(key) {
	case kernelargs.Target:
		return c.Target.addAddress(value)
	case kernelargs.Frontend:
		err = c.Target.setFrontend(value)
		if c.Target.Frontend == "socket" {
			err = errors.New("a boot needs block devices")
		}
	case kernelargs.LUNs:
		return c.Target.addLUNs(value)
	case kernelargs.RXE:
		c.RXE = append(c.RXE, value)
		return kernelargs.CheckDevice(value)
	case kernelargs.Kexec:
		c.Kexec, err = parseBool(cmp.Or(value, "on"))
	case kernelargs.Tunable:
		if key == "timeout" && bareSeconds.MatchString(value) { // as every other timeout on that line is
			value += "s"
		}
		c.Set = append(c.Set, key+"="+value)
	}
	return err
}

func (c *Cmdline) setRoot(value string) (err error) {
	c.Root.Source = Source{}
	switch {
	case strings.HasPrefix(strings.ToLower(value), rootPathScheme):
		return c.Target.addAddress(value)
	case value != "dhcp":
		c.Root.Source, err = parseSource(strings.TrimPrefix(value, "block:")) // dracut's prefix
	}
	return err
}
