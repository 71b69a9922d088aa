package config_test

import (
	"testing"

	"github.com/srpinit/srpinit/config"
	"github.com/srpinit/srpinit/internal/testutil/check"
)

func TestPathTunables(t *testing.T) {
	load := func(settings ...string) (config.Config, error) {
		return config.Load(config.Sources{Set: settings, NoEnvironment: true})
	}
	check.Equal(t, config.Default().Service.PathPolicy, config.PathLeastWork)
	for value, want := range map[string]config.PathPolicy{
		"Failover": config.PathFailover, "least_work": config.PathLeastWork,
	} {
		cfg, err := load("path_policy=" + value)
		check.NoError(t, err)
		check.Equal(t, cfg.Service.PathPolicy, want)
	}
	for value, want := range map[string]int{"AUTO": 0, "4": 4, "0": 1, "1000": 64} {
		cfg, err := load("channels=" + value)
		check.NoError(t, err)
		check.Equal(t, cfg.Service.Channels, want)
	}
	_, err := load("path_policy=round-robin")
	check.ErrorHas(t, err, "is not least-work or failover")
	_, err = load("channels=many")
	check.ErrorHas(t, err, "is not auto or a whole number")
}
