// Package metrics serves the health of the storage and its counters to Prometheus.
package metrics

import (
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/health"
	"github.com/srpinit/srpinit/internal/up"
)

// State is what one scrape reports.
type State struct {
	Report   health.Report
	Sessions []backend.Attachment
	// Readable says that Sessions is whole, and ConfigOK that the last attempt to read the file worked.
	Readable, ConfigOK bool
	Steps              []up.Step
	// LoggedOut has the Key of each session that an operator has logged out.
	LoggedOut []string
	// Reloaded says that the config file has been read again since the last scrape.
	Reloaded bool
	// Version is srpinit's.
	Version string
}
