//go:build !nometrics

package metrics

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"

	"github.com/srpinit/srpinit/internal/attach"
	"github.com/srpinit/srpinit/internal/wire"
)

// Serve answers on /metrics until stop is called.
func Serve(ctx context.Context, address string, read func() State) (bound net.Addr, stop func(), err error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, nil, fmt.Errorf("serve metrics: %w", err)
	}
	const patience = 30 * time.Second
	var one sync.Mutex
	registry, mux := prometheus.NewRegistry(), http.NewServeMux()
	registry.MustRegister(collector(read))
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, _ *http.Request) { // promhttp would not fit a boot's 16 MB
		one.Lock()
		families, _ := registry.Gather() // what could be gathered is served all the same
		one.Unlock()
		w.Header().Set("Content-Type", string(expfmt.NewFormat(expfmt.TypeTextPlain)))
		for _, family := range families {
			_, _ = expfmt.MetricFamilyToText(w, family)
		}
	})
	server := &http.Server{Handler: mux, ReadTimeout: patience, WriteTimeout: patience, IdleTimeout: 4 * patience, MaxHeaderBytes: 16 << 10}
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) }) // it ends only when closed
	return listener.Addr(), func() { _ = server.Close(); serving.Wait() }, nil
}

type collector func() State

// Describe says nothing, since the series come and go.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (read collector) Collect(out chan<- prometheus.Metric) {
	emit := func(kind prometheus.ValueType, name, help string, value float64, labels prometheus.Labels) {
		for key, text := range labels {
			labels[key] = wire.Printable(text)
		}
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc("srpinit_"+name, help, nil, labels), kind, value)
	}
	flag := func(name, help string, holds bool, labels prometheus.Labels) {
		emit(prometheus.GaugeValue, name, help, map[bool]float64{true: 1}[holds], labels)
	}
	state := read()
	flag("config_ok", "Whether the config file was good when it was last read.", state.ConfigOK, nil)
	flag("sessions_readable", "Whether all sessions could be read.", state.Readable, nil)
	running, ports := make(map[string]bool), make(map[string]bool)
	for _, a := range state.Sessions {
		running[a.Key()] = a.State == attach.Running
		session := prometheus.Labels{"path": a.Path, "frontend": string(a.Frontend), "ioc_guid": a.IOCGUID.String(), "id_ext": a.IDExt.String()}
		flag("session_up", "Whether the session carries I/O.", a.State == attach.Running, session)
		emit(prometheus.GaugeValue, "session_queue_depth", "The granted depth.", float64(a.QueueDepth), session)
		emit(prometheus.CounterValue, "session_reconnects_total", "Logins after a lost path.", float64(a.Reconnects), session)
		emit(prometheus.GaugeValue, "session_retries", "Retries, as status counts them.", float64(a.Retries), session)
		for _, d := range a.Disks {
			disk := prometheus.Labels{"path": a.Path, "lun": fmt.Sprint(d.Number), "wwid": d.WWID, "device": d.Device}
			flag("disk_up", "Whether the disk can do I/O.", a.State == attach.Running && d.Problem == "", disk)
			emit(prometheus.GaugeValue, "disk_size_bytes", "The size of the disk.", float64(d.Size), disk)
		}
		if c := a.Counters; c != nil && !ports[a.Port] {
			ports[a.Port] = true
			for event, n := range map[string]uint64{"sent": c.Sent, "retried": c.Retried, "timed_out": c.TimedOut, "dropped": c.Dropped, "queued": c.Queued} {
				emit(prometheus.CounterValue, "mads_total", "Management datagrams of a local port.", float64(n), prometheus.Labels{"port": a.Port, "event": event})
			}
		}
	}
	for _, s := range state.Steps {
		if s.IsMount {
			flag("mount_up", "Whether a mount of the config file is mounted.", s.IsUp(), prometheus.Labels{"mount": s.Name})
			continue
		}
		var works bool
		for _, a := range s.Sessions {
			works = works || running[a.Key()]
		}
		flag("target_up", "Whether a target of the config file has a path that carries I/O.", works, prometheus.Labels{"target": s.Name})
	}
}
