package config

// Keys returns the name of every tunable, as [Sources.Set] takes it.
func Keys() (keys []string) {
	for _, t := range new(Config).tunables() {
		keys = append(keys, t.key)
	}
	return keys
}
