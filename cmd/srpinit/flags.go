package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/srpinit/srpinit/internal/resolve"
	"github.com/srpinit/srpinit/internal/support/bytesize"
	"github.com/srpinit/srpinit/internal/support/hexid"
	"github.com/srpinit/srpinit/ioc"
)

// parsedFlag adds a flag that parse reads into value.
func parsedFlag[T any](flags *pflag.FlagSet, value *T, parse func(string) (T, error), name, usage string) {
	flags.Func(name, usage, func(s string) (err error) {
		*value, err = parse(s)
		return err
	})
}

// sizeUpTo returns a parser of sizes from one byte to limit.
func sizeUpTo(limit int64) func(string) (int, error) {
	return func(s string) (int, error) {
		n, err := bytesize.Parse(s)
		if err != nil || n < 1 || n > limit {
			return 0, fmt.Errorf("not a size up to %s, such as 4096 or 4k", bytesize.Format(limit))
		}
		return int(n), nil
	}
}

// addPortFlags adds the flags of every command that uses a local port. config reads them.
func addPortFlags(flags *pflag.FlagSet) {
	flags.String("via", "", "local `PORT` to use: an IP address, an RDMA port such as mlx5_0:1, "+
		"or sim:LID (default: by the route, or all)")
	flags.String("timeout", "90s", "give up after this `DURATION`")
}

func addRulesFlag(flags *pflag.FlagSet) {
	flags.String("rules", "", "allow and deny SRP services by the rules in this srp_daemon.conf `FILE`")
}

func (a *app) addTraceFlag(flags *pflag.FlagSet) {
	flags.StringVar(&a.tracePath, "trace", "", "write every management datagram to this capture `FILE`")
}

func addIDExtFlag(flags *pflag.FlagSet, o *resolve.Options) {
	parsedFlag(flags, &o.IDExt, func(s string) (*ioc.Extension, error) {
		ext, err := hexid.Parse[ioc.Extension](s)
		return &ext, err
	}, "id-ext", "use only the service with this id_ext, in `HEX`")
}

func addIdentityFlags(flags *pflag.FlagSet) {
	flags.String("initiator-guid", "port", "`GUID` of the initiator port ID: port, node or hex digits")
	flags.String("initiator-ext", "auto",
		"`EXTENSION` of the initiator port ID: auto, none, target-guid, reversed, id-ext or hex digits")
}

// addLoginFlags adds the flags of every command that logs in.
func (a *app) addLoginFlags(flags *pflag.FlagSet, o *resolve.Options) {
	addPortFlags(flags)
	a.addTraceFlag(flags)
	addIdentityFlags(flags)
	parsedFlag(flags, &o.PKey, hexid.PKey, "pkey", "partition key in `HEX` (default ffff)")
	parsedFlag(flags, &o.Class, hexid.Class, "io-class",
		"I/O `CLASS`, which sets the layout of port IDs: 0100 or ff00 (default: as discovered)")
	addIDExtFlag(flags, o)
	addLUNFlag(flags, o, "use only the LUN with this `NUMBER`")
}

// addLUNFlag adds a flag that may be repeated, and takes lists.
func addLUNFlag(flags *pflag.FlagSet, o *resolve.Options, usage string) {
	flags.Func("lun", usage, func(s string) error {
		for item := range strings.SplitSeq(s, ",") {
			n, err := strconv.ParseUint(strings.TrimSpace(item), 10, 64)
			if err != nil {
				return errors.New("not a decimal LUN number")
			}
			o.LUNs = append(o.LUNs, n)
		}
		return nil
	})
}

// needs refuses a command line without arguments.
func needs(what string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		if len(args) == 0 {
			return errors.New("name " + what)
		}
		return nil
	}
}
