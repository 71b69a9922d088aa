//go:build !nometrics

package metrics

import (
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/srpinit/srpinit/internal/wire"
)

// family is the series of one name.
type family struct {
	desc *prometheus.Desc
	kind prometheus.ValueType
	// merge joins two values with the same labels, as of two disks with one WWID. Sending both would fail the scrape.
	merge func(a, b float64) float64
}

func lowest(a, b float64) float64  { return min(a, b) }
func highest(a, b float64) float64 { return max(a, b) }
func sum(a, b float64) float64     { return a + b }

func gauge(name, help string, merge func(a, b float64) float64, labels ...[]string) *family {
	return &family{prometheus.NewDesc("srpinit_"+name, help, slices.Concat(labels...), nil), prometheus.GaugeValue, merge}
}

func counter(name, help string, labels ...[]string) *family {
	f := gauge(name, help, sum, labels...)
	f.kind = prometheus.CounterValue
	return f
}

// samples has the values of one scrape.
type samples map[series]float64

type series struct {
	family *family
	// labels is their values, each followed by a separator.
	labels string
}

// separator is not printable, so no label has it.
const separator = "\x00"

func (s samples) add(f *family, value float64, labels ...string) {
	var joined strings.Builder
	for _, label := range labels {
		joined.WriteString(wire.Printable(label))
		joined.WriteString(separator)
	}
	key := series{f, joined.String()}
	if earlier, twice := s[key]; twice {
		value = f.merge(earlier, value)
	}
	s[key] = value
}

func (s samples) flag(f *family, holds bool, labels ...string) {
	var value float64
	if holds {
		value = 1
	}
	s.add(f, value, labels...)
}

func (s samples) send(out chan<- prometheus.Metric) {
	for key, value := range s {
		labels := strings.Split(key.labels, separator)
		out <- prometheus.MustNewConstMetric(key.family.desc, key.family.kind, value, labels[:len(labels)-1]...)
	}
}
