package config

import (
	"os"
	"slices"
	"strconv"
	"strings"
)

// Origin is the value of a tunable, and where that has come from.
type Origin struct {
	// Key and Value are as [Sources.Set] takes them. A value that was out of range is the one that is used instead.
	Key, Value string
	// Source is default, file, environment, flag or set. It is tunable for a kernel option that follows another key.
	Source string
	// Where is the place in the file, or the name of the variable, the flag or that other key.
	Where string
}

// Explain is [Load], and also returns the origin of each tunable, in the order of [Keys].
// If a value is invalid, or names a rules file that is, the origins end with it.
func Explain(src Sources) (Config, []Origin, error) {
	var origins []Origin
	c, err := src.load(func(o Origin) { origins = append(origins, o) })
	if err != nil {
		return c, origins, err
	}
	general := c.generalTunables()
	for i := range origins {
		o := &origins[i]
		option, isKernel := strings.CutPrefix(o.Key, "kernel.")
		n, inForce := c.Kernel.Options[option]
		switch {
		case o.Key == "rules":
			o.Value = c.RulesFile
		case o.Key == "run_dir":
			o.Value = c.Service.RunDir
		case isKernel && inForce && o.Value == "":
			o.Value, o.Source, o.Where = strconv.Itoa(n), "tunable", general[option].key
		}
	}
	return c, origins, nil
}

// origin finds the source of a key that counts. Their order is that of merge.
func (src Sources) origin(f *file, key, value string) Origin {
	o := Origin{Key: key, Value: value, Source: "default"}
	isSet := slices.ContainsFunc(src.Set, func(item string) bool {
		name, _, _ := strings.Cut(item, "=")
		return plainKey(name) == plainKey(key)
	})
	flag := src.flag(key)
	switch {
	case isSet:
		o.Source = "set"
	case flag != nil && flag.Changed:
		o.Source, o.Where = "flag", "--"+flag.Name
	case !src.NoEnvironment && os.Getenv(variable(key)) != "":
		o.Source, o.Where = "environment", variable(key)
	case f.tunables[key].node != nil:
		o.Source, o.Where = "file", f.tunables[key].origin()
	}
	return o
}
