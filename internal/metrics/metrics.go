//go:build !nometrics

package metrics

import (
	"context"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"

	"github.com/srpinit/srpinit/internal/backend"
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
	mux := http.NewServeMux()
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, _ *http.Request) { // client_golang would not fit in 16 MB
		one.Lock()
		families := gather(read())
		one.Unlock()
		w.Header().Set("Content-Type", string(expfmt.NewFormat(expfmt.TypeTextPlain)))
		for _, name := range slices.Sorted(maps.Keys(families)) {
			_, _ = expfmt.MetricFamilyToText(w, families[name]) // the client has gone
		}
	})
	server := &http.Server{
		Handler: mux, ReadTimeout: patience, WriteTimeout: patience, IdleTimeout: 4 * patience,
		MaxHeaderBytes: 16 << 10,
	}
	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(listener) }) // it ends only when closed
	return listener.Addr(), func() { _ = server.Close(); serving.Wait() }, nil
}

type labels = map[string]string

func gather(state State) map[string]*dto.MetricFamily {
	const gauge, counter = dto.MetricType_GAUGE, dto.MetricType_COUNTER
	families := make(map[string]*dto.MetricFamily)
	emit := func(kind dto.MetricType, name, help string, value float64, labels labels) {
		if families[name] == nil {
			families[name] = &dto.MetricFamily{Name: new("srpinit_" + name), Help: &help, Type: &kind}
		}
		metric := &dto.Metric{Gauge: &dto.Gauge{Value: &value}, Counter: &dto.Counter{Value: &value}} // the type picks one
		for _, key := range slices.Sorted(maps.Keys(labels)) {
			metric.Label = append(metric.Label, &dto.LabelPair{Name: &key, Value: new(wire.Printable(labels[key]))})
		}
		families[name].Metric = append(families[name].Metric, metric)
	}
	flag := func(name, help string, holds bool, labels labels) {
		emit(gauge, name, help, map[bool]float64{true: 1}[holds], labels)
	}
	flag("config_ok", "Whether the config file was good when it was last read.", state.ConfigOK, nil)
	flag("sessions_readable", "Whether all sessions could be read.", state.Readable, nil)
	running, ports := make(map[string]bool), make(map[string]bool)
	for _, a := range state.Sessions {
		running[a.Key()] = a.State == backend.Running
		session := labels{
			"path": a.Name, "frontend": string(a.Frontend), "ioc_guid": a.IOCGUID.String(),
			"id_ext": a.IDExt.String(),
		}
		flag("session_up", "Whether the session carries I/O.", a.State == backend.Running, session)
		emit(gauge, "session_queue_depth", "The granted depth.", float64(a.QueueDepth), session)
		emit(counter, "session_reconnects_total", "Logins after a lost path.", float64(a.Reconnects), session)
		emit(gauge, "session_retries", "Retries, as status counts them.", float64(a.Retries), session)
		for _, d := range a.Disks {
			disk := labels{"path": a.Name, "lun": fmt.Sprint(d.Number), "wwid": d.WWID, "device": d.Device}
			flag("disk_up", "Whether the disk can do I/O.", a.State == backend.Running && d.Problem == "", disk)
			emit(gauge, "disk_size_bytes", "The size of the disk.", float64(d.Size), disk)
		}
		if c := a.Counters; c != nil && !ports[a.Port] {
			ports[a.Port] = true
			for event, n := range map[string]uint64{
				"sent": c.Sent, "retried": c.Retried, "timed_out": c.TimedOut,
				"dropped": c.Dropped, "queued": c.Queued,
			} {
				emit(counter, "mads_total", "Management datagrams of a local port.", float64(n),
					labels{"port": a.Port, "event": event})
			}
		}
	}
	for _, s := range state.Steps {
		if s.IsMount {
			flag("mount_up", "Whether a mount of the config file is mounted.", s.IsUp(), labels{"mount": s.Name})
			continue
		}
		var works bool
		for _, a := range s.Sessions {
			works = works || running[a.Key()]
		}
		flag("target_up", "Whether a target of the config file has a path that carries I/O.", works, labels{"target": s.Name})
	}
	return families
}
