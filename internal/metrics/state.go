// Package metrics serves the state of the sessions and of the config file to Prometheus.
package metrics

import (
	"github.com/srpinit/srpinit/internal/backend"
	"github.com/srpinit/srpinit/internal/up"
)

// State is what one scrape reports.
type State struct {
	Sessions []backend.Attachment
	// Readable says that Sessions is whole, and ConfigOK that the last attempt to read the file worked.
	Readable, ConfigOK bool
	Steps              []up.Step
}
