package up

import "github.com/srpinit/srpinit/config"

// Desired is what should be attached and mounted.
type Desired struct {
	// Name identifies it from run to run: what an earlier state of the same name has brought up, and this one lacks,
	// is taken down. States of different names leave each other's sessions and mounts alone.
	// It is the absolute path of the config file, if there is one. Only such a state keeps others from taking down
	// what it shares with them.
	Name string
	// Targets, Mounts and Rules are as in [config.Config]. FileRules is the end of Rules that comes from a rules file.
	Targets          []config.Entry
	Mounts           []config.Mount
	Rules, FileRules config.Rules
	// ForeignRules is the path of that rules file if a flag or a variable names it, not the config file.
	ForeignRules string
}

// DesiredBy returns all that cfg names or allows.
func DesiredBy(cfg config.Config, name string) Desired {
	d := Desired{Name: name, Targets: cfg.Targets, Mounts: cfg.Mounts, Rules: cfg.Rules, FileRules: cfg.FileRules}
	if cfg.RulesOverridden {
		d.ForeignRules = cfg.RulesFile
	}
	return d
}

// isEmpty reports whether there is no file, or one that says nothing at all. `targets: []` says something.
func (d Desired) isEmpty() bool { return d.Targets == nil && len(d.Mounts)+len(d.Rules) == 0 }

// Optional reports whether the machine is up without e: it says so, or all the mounts that name it do.
func (d Desired) Optional(e config.Entry) bool {
	var named, needed bool
	for _, mount := range d.Mounts {
		for _, source := range sourcesOf(mount) {
			if source.Kind == "" && source.Value == e.Name {
				named, needed = true, needed || !mount.Optional
			}
		}
	}
	return e.Optional || named && !needed
}
