package config_test

import (
	"fmt"
	"log"

	"github.com/srpinit/srpinit/config"
)

// This reads a config file, and overrides one tunable as the flag --set does.
func ExampleLoad() {
	cfg, err := config.Load(config.Sources{File: "testdata/sample.yaml", Set: []string{"queue_depth=32"}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("timeout:", cfg.Timeout)
	fmt.Println("queue depth:", cfg.Session.QueueDepth)
	for _, target := range cfg.Targets {
		fmt.Println("target", target.Name, "at", target.Addresses)
	}
	for _, mount := range cfg.Mounts {
		fmt.Println("mount", mount.Source, "on", mount.Path)
	}
	// Output:
	// timeout: 45s
	// queue depth: 32
	// target scratch at [192.0.2.2:5555 505400e000000002]
	// mount scratch/1-part2 on /mnt/données du labo
	// mount LABEL=été 1 on /srv
}

// This starts from the defaults, as a program does that has its own configuration.
func ExampleDefault() {
	cfg := config.Default()
	cfg.Session.QueueDepth = 32
	fmt.Println(cfg.Timeout, cfg.Session.QueueDepth, cfg.Session.MaxTransfer)
	// Output: 1m30s 32 1048576
}

// This parses a TARGET as the command line takes it.
func ExampleParseTarget() {
	target, err := config.ParseTarget("[2001:db8::2]:5555")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(target.Form == config.FormHost, target.Host, target.Port)
	// Output: true 2001:db8::2 5555
}

// This asks a file's rules whether srpinit may log in to two discovered controllers.
func ExampleRules_Admit() {
	cfg, err := config.Load(config.Sources{File: "testdata/sample.yaml"})
	if err != nil {
		log.Fatal(err)
	}
	for _, target := range []config.Target{{IOCGUID: 0x0002c90300a1b2c0}, {IOCGUID: 0x0002c90300ffffff}} {
		rule, allowed := cfg.Rules.Admit(target, false)
		fmt.Println(target.IOCGUID, allowed, rule.Options)
	}
	// Output:
	// 0002c90300a1b2c0 true [queue_size=128]
	// 0002c90300ffffff false []
}
