package kernelargs

import (
	"maps"
	"slices"
)

// Parameter is what a word that starts with srp. sets.
type Parameter int

// The parameters. Every key that is none of the others is a Tunable.
const (
	Tunable Parameter = iota
	Target
	Frontend
	LUNs
	RXE
	Kexec
)

var parameters = map[string]Parameter{
	"target": Target, "frontend": Frontend, "lun": LUNs, "luns": LUNs, "rxe": RXE, "kexec": Kexec,
}

// ParameterOf takes a key without its prefix.
func ParameterOf(key string) Parameter { return parameters[key] }

// ParameterKeys returns the keys that are not tunables.
func ParameterKeys() []string { return slices.Sorted(maps.Keys(parameters)) }
