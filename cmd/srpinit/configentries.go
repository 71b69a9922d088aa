package main

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/srpinit/srpinit/config"
)

// configTargetJSON is a target of config show, with the keys of the config file.
type configTargetJSON struct {
	Name      string   `json:"name"`
	Addresses []string `json:"addresses"`
	Frontend  string   `json:"frontend"`
	Socket    string   `json:"socket,omitempty"`
	LUNs      []uint64 `json:"luns,omitempty"`
	Paths     int      `json:"paths,omitempty"`
	IDExt     string   `json:"id_ext,omitempty"`
	PKey      string   `json:"pkey,omitempty"`
	Class     string   `json:"io_class,omitempty"`
	ReadOnly  bool     `json:"read_only"`
	Optional  bool     `json:"optional"`
	Join      bool     `json:"join,omitempty"`
	From      string   `json:"from"`
}

func describeEntry(e config.Entry, from string) configTargetJSON {
	t := configTargetJSON{
		Name: e.Name, Addresses: e.Addresses, Frontend: e.Frontend, Socket: e.Socket, LUNs: e.LUNs,
		Paths: e.MinPaths, ReadOnly: e.ReadOnly, Optional: e.Optional, Join: e.Join, From: from,
	}
	if e.IDExt != nil {
		t.IDExt = e.IDExt.String()
	}
	if e.PKey != 0 {
		t.PKey = fmt.Sprintf("%04x", uint16(e.PKey))
	}
	if e.Class != 0 {
		t.Class = classText(e.Class)
	}
	return t
}

func (t configTargetJSON) cells() []string {
	var k statedKeys
	for _, address := range t.Addresses {
		k.add("address", address)
	}
	if t.Frontend != "auto" {
		k.add("frontend", t.Frontend)
	}
	k.add("socket", t.Socket)
	var luns []string
	for _, n := range t.LUNs {
		luns = append(luns, strconv.FormatUint(n, 10))
	}
	k.add("luns", strings.Join(luns, ","))
	if t.Paths > 0 {
		k.add("paths", strconv.Itoa(t.Paths))
	}
	k.add("id_ext", t.IDExt)
	k.add("pkey", t.PKey)
	k.add("io_class", t.Class)
	k.addIf("read_only", t.ReadOnly)
	k.addIf("optional", t.Optional)
	k.addIf("join", t.Join)
	return []string{t.Name, strings.Join(k, " "), t.From}
}

type configMountJSON struct {
	Path     string                `json:"path"`
	Source   string                `json:"source"`
	Type     string                `json:"type,omitempty"`
	Options  string                `json:"options,omitempty"`
	Optional bool                  `json:"optional"`
	Fsck     bool                  `json:"fsck,omitempty"`
	LUKS     []configContainerJSON `json:"luks,omitempty"`
	From     string                `json:"from"`
}

type configContainerJSON struct {
	Source  string `json:"source"`
	Name    string `json:"name,omitempty"`
	KeyFile string `json:"key_file"`
}

func describeConfigMount(m config.Mount, from string) configMountJSON {
	var containers []configContainerJSON
	for _, c := range m.Containers() {
		containers = append(containers, configContainerJSON{c.Source.String(), c.Name, c.KeyFile})
	}
	return configMountJSON{m.Path, m.Source.String(), m.Type, m.Options, m.Optional, m.Fsck, containers, from}
}

func (m configMountJSON) cells() []string {
	var k statedKeys
	k.add("source", m.Source)
	k.add("type", m.Type)
	k.add("options", m.Options)
	k.addIf("optional", m.Optional)
	k.addIf("fsck", m.Fsck)
	for _, c := range m.LUKS {
		k.add("luks", c.Source)
		k.add("name", c.Name)
		k.add("key_file", c.KeyFile)
	}
	return []string{m.Path, strings.Join(k, " "), m.From}
}

type configRuleJSON struct {
	Allow bool `json:"allow"`
	// Match and Options have KEY=VALUE items. A rule without Match matches every service.
	Match   []string `json:"match"`
	Options []string `json:"options"`
	From    string   `json:"from"`
}

func describeRule(r config.Rule) configRuleJSON {
	match := statedKeys{}
	if r.IDExt != nil {
		match.add("id_ext", r.IDExt.String())
	}
	if r.IOCGUID != nil {
		match.add("ioc_guid", r.IOCGUID.String())
	}
	if r.ServiceID != nil {
		match.add("service_id", r.ServiceID.String())
	}
	if r.DGID != nil {
		match.add("dgid", r.DGID.String())
	}
	if r.PKey != nil {
		match.add("pkey", fmt.Sprintf("%04x", uint16(*r.PKey)))
	}
	return configRuleJSON{r.Allow, match, append([]string{}, r.Options...), r.Origin}
}

func (r configRuleJSON) cells() []string {
	verdict := "deny"
	if r.Allow {
		verdict = "allow"
	}
	keys := append([]string{cmp.Or(strings.Join(r.Match, " "), "all")}, r.Options...)
	return []string{verdict, strings.Join(keys, " "), r.From}
}

// statedKeys is KEY=VALUE items, without those whose value is empty or false.
type statedKeys []string

func (k *statedKeys) add(key, value string) {
	if value != "" {
		*k = append(*k, key+"="+quoteValue(value))
	}
}

func (k *statedKeys) addIf(key string, on bool) {
	if on {
		k.add(key, "true")
	}
}
