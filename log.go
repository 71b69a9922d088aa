package srpinit

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"slices"

	"github.com/rs/zerolog"
)

// newLog returns a logger for the internal packages that passes its events to the caller's, which may be nil.
func newLog(to *slog.Logger) zerolog.Logger {
	if to == nil {
		return zerolog.Nop()
	}
	return zerolog.New(slogWriter{to})
}

// slogWriter turns zerolog's lines of JSON into slog's records.
type slogWriter struct{ to *slog.Logger }

var slogLevels = map[zerolog.Level]slog.Level{
	zerolog.TraceLevel: slog.LevelDebug,
	zerolog.DebugLevel: slog.LevelDebug,
	zerolog.InfoLevel:  slog.LevelInfo,
	zerolog.WarnLevel:  slog.LevelWarn,
	zerolog.ErrorLevel: slog.LevelError,
}

func (w slogWriter) Write(line []byte) (int, error) { return w.WriteLevel(zerolog.InfoLevel, line) }

func (w slogWriter) WriteLevel(level zerolog.Level, line []byte) (int, error) {
	decoder := json.NewDecoder(bytes.NewReader(line))
	decoder.UseNumber() // a LUN has more bits than a float
	var fields map[string]any
	if err := decoder.Decode(&fields); err != nil {
		return 0, fmt.Errorf("decode a log event: %w", err)
	}
	message, _ := fields[zerolog.MessageFieldName].(string)
	delete(fields, zerolog.MessageFieldName)
	delete(fields, zerolog.LevelFieldName)
	var attrs []slog.Attr
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		attrs = append(attrs, slog.Any(key, fields[key]))
	}
	w.to.LogAttrs(context.Background(), slogLevels[level], message, attrs...)
	return len(line), nil
}
